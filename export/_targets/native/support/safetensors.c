/* Reads the header of a safetensors file: eight bytes of length, then JSON that gives each array's place. */

enum { MOST_STORED_AXES = 32 };

typedef struct {
    const char *name, *type;
    int rank;
    int64_t shape[MOST_STORED_AXES];
    int64_t range[2]; /* in the bytes after the header */
} tensor;

typedef struct {
    const char *format, *identity, *crc32;
    size_t count;
    tensor *tensors; /* in the order of their names */
} contents;

/* The parser works on a copy of the header that ends with a zero, and unescapes strings where they lie. */

static bool take(char **text, char expected)
{
    *text += strspn(*text, " \t\r\n");
    if (**text != expected) return false;
    ++*text;
    return true;
}

/* The number in a `\uXXXX`, or zero if the text does not start with one. */
static long take_unit(char **text)
{
    char digits[5] = "";
    if (strncmp(*text, "\\u", 2) || strspn(strncpy(digits, *text + 2, 4), "0123456789abcdefABCDEF") < 4) return 0;
    *text += 6;
    return strtol(digits, NULL, 16);
}

/* Write an escape's character at `end` in UTF-8, which is never longer than the escape. */
static bool take_escape(char **text, char **end)
{
    static const char written[] = "\"\\/bfnrt", meant[] = "\"\\/\b\f\n\r\t";
    const char *simple = (*text)[1] ? strchr(written, (*text)[1]) : NULL;
    long code = simple ? (*text += 2, meant[simple - written]) : take_unit(text);
    if (code >> 10 == 0xd800 >> 10) { /* the first half of a surrogate pair */
        long second = take_unit(text);
        if (second >> 10 != 0xdc00 >> 10) return false;
        code = 0x10000 + ((code & 1023) << 10) + (second & 1023);
    }
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *(*end)++ = (char)("\x00\xc0\xe0\xf0"[more] | code >> 6 * more);
    while (more--) *(*end)++ = (char)(0x80 | (code >> 6 * more & 63));
    return code;
}

static bool take_string(char **text, const char **result)
{
    if (!take(text, '"')) return false;
    char *end = *text;
    *result = end;
    while (**text != '"') {
        if (**text && **text != '\\') *end++ = *(*text)++;
        else if (!**text || !take_escape(text, &end)) return false;
    }
    ++*text;
    *end = 0;
    return true;
}

static bool take_numbers(char **text, int64_t *numbers, int most, int *count)
{
    *count = 0;
    if (!take(text, '[')) return false;
    if (take(text, ']')) return true;
    do {
        *text += strspn(*text, " \t\r\n");
        size_t digits = strspn(*text, "0123456789");
        if (!digits || digits > 18 || *count == most) return false;
        numbers[(*count)++] = strtoll(*text, text, 10);
    } while (take(text, ','));
    return take(text, ']');
}

static bool take_metadata(char **text, contents *found)
{
    if (!take(text, '{')) return !strncmp(*text, "null", 4) && (*text += 4);
    if (take(text, '}')) return true;
    do {
        const char *key, *value;
        if (!take_string(text, &key) || !take(text, ':') || !take_string(text, &value)) return false;
        if (!strcmp(key, "format")) found->format = value;
        if (!strcmp(key, "identity")) found->identity = value;
        if (!strcmp(key, "crc32")) found->crc32 = value;
    } while (take(text, ','));
    return take(text, '}');
}

static bool take_tensor(char **text, tensor *found)
{
    int ends = 0;
    found->rank = -1;
    if (!take(text, '{')) return false;
    do {
        const char *key;
        if (!take_string(text, &key) || !take(text, ':')) return false;
        bool taken = !strcmp(key, "dtype")          ? take_string(text, &found->type)
                     : !strcmp(key, "shape")        ? take_numbers(text, found->shape, MOST_STORED_AXES, &found->rank)
                     : !strcmp(key, "data_offsets") ? take_numbers(text, found->range, 2, &ends)
                                                    : false;
        if (!taken) return false;
    } while (take(text, ','));
    return take(text, '}') && found->type && found->rank >= 0 && ends == 2 && found->range[0] <= found->range[1];
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const tensor *)a)->name, ((const tensor *)b)->name);
}

/* The most arrays that a header of this length can describe. */
static size_t most_tensors(size_t length)
{
    return length / strlen("'':{'dtype':'','shape':[],'data_offsets':[0,0]}") + 1;
}

static bool parse_header(char *text, contents *found)
{
    if (!take(&text, '{')) return false;
    do {
        const char *name;
        if (!take_string(&text, &name) || !take(&text, ':')) return false;
        if (!strcmp(name, "__metadata__")) {
            if (!take_metadata(&text, found)) return false;
        } else {
            found->tensors[found->count] = (tensor){.name = name};
            if (!take_tensor(&text, &found->tensors[found->count++])) return false;
        }
    } while (take(&text, ','));
    qsort(found->tensors, found->count, sizeof(tensor), by_name);
    return take(&text, '}') && take(&text, 0);
}
