/* Checkpoints, the same as those of pinnion.runtime.format.checkpoint. `states` is in the order of its names. */

enum { LENGTH_BYTES = 8, CRC_DIGITS = 8, LONGEST_HEADER = 100000000 };

typedef struct {
    uint32_t value, table[256];
} crc;

static void start_crc(crc *sum)
{
    sum->value = UINT32_MAX;
    for (uint32_t i = 0; i < 256; i++) {
        uint32_t bits = i;
        for (int j = 0; j < 8; j++) bits = bits >> 1 ^ (bits & 1 ? 0xedb88320u : 0);
        sum->table[i] = bits;
    }
}

static void extend_crc(crc *sum, const char *data, size_t size)
{
    uint32_t value = sum->value;
    for (size_t i = 0; i < size; i++) value = value >> 8 ^ sum->table[(value ^ (unsigned char)data[i]) & 255];
    sum->value = value;
}

static void finish_crc(const crc *sum, char digits[CRC_DIGITS + 1]) { sprintf(digits, "%08" PRIx32, ~sum->value); }

/* Writing. The header is the same each time, but for its checksum. */

typedef bool sink(void *destination, const char *data, size_t size);

static const char *state_bytes(handle *net, int index)
{
    return readable(net, net->state->current[index], states[index].bytes);
}

static bool emit(handle *net, sink *put, void *destination)
{
    crc sum;
    char digits[CRC_DIGITS + 1];
    start_crc(&sum);
    for (int i = 0; i < STATES; i++) extend_crc(&sum, state_bytes(net, i), states[i].bytes);
    finish_crc(&sum, digits);

    const char *header = BLOB + HEADER_OFFSET;
    bool written = put(destination, header, CRC_POSITION) && put(destination, digits, CRC_DIGITS) &&
                   put(destination, header + CRC_POSITION + CRC_DIGITS, HEADER_BYTES - CRC_POSITION - CRC_DIGITS);
    for (int i = 0; written && i < STATES; i++)
        written = put(destination, state_bytes(net, file_order[i]), states[file_order[i]].bytes);
    return written;
}

static bool put_in_memory(void *destination, const char *data, size_t size)
{
    char **next = destination;
    memcpy(*next, data, size);
    *next += size;
    return true;
}

static bool put_in_file(void *destination, const char *data, size_t size)
{
    while (size) {
        ssize_t done = write(*(int *)destination, data, size);
        if (done < 0 && errno != EINTR) return false;
        if (done > 0) data += done, size -= done;
    }
    return true;
}

static int write_to_memory(handle *net, void *buffer, size_t size)
{
    if (!buffer) return fail(net, ARGUMENT, "A null pointer was given for the checkpoint's buffer.");
    if (size < CHECKPOINT_LENGTH)
        return fail(net, SHAPE, "A checkpoint needs %zu bytes, but the buffer has %zu.", (size_t)CHECKPOINT_LENGTH,
                    size);
    char *next = buffer;
    int status = require_host(net, "buffer", buffer);
    if (!status) emit(net, put_in_memory, &next);
    return status;
}

/* Create a hidden file beside `path`, with a name that no other thread, rank or node is using. */
static int create_partial(const char *path, char partial[PATH_MAX])
{
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    for (unsigned tag = (unsigned)getpid() << 10;; tag++) {
        if (snprintf(partial, PATH_MAX, "%.*s.%.200s.%08x.partial", (int)(name - path), path, name, tag) >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return -1;
        }
        int file = open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file >= 0 || (errno != EEXIST && errno != EINTR)) return file;
    }
}

/* The file appears whole or not at all. */
static int write_to_file(handle *net, const char *path)
{
    if (!path) return fail(net, ARGUMENT, "A null pointer was given for the checkpoint's path.");
    char partial[PATH_MAX];
    int file = create_partial(path, partial), error = file < 0 ? errno : 0;
    if (!error) {
        if (!emit(net, put_in_file, &file) || fsync(file)) error = errno;
        if (close(file) && !error) error = errno;
        if (!error && (has_changed(net) || queue_status(net))) error = EBUSY; /* which `end` reports */
        if (!error && rename(partial, path)) error = errno;
        if (error) unlink(partial);
    }
    return !error ? 0
                  : fail(net, FILE_ACCESS,
                         "Cannot write %.600s: %s. Any earlier file is unchanged. Check the folder and its free space.",
                         path, strerror(error));
}

/* Reading. Nothing changes until the whole checkpoint has been accepted. `source` is its name, for messages. */

static int damaged(handle *net, const char *source, const char *why)
{
    return fail(net, DAMAGED, "The checkpoint %.600s is damaged (%s). Copy it again, or use an earlier one.", source,
                why);
}

static int foreign(handle *net, const char *source, const char *why, const char *name)
{
    return fail(net, FOREIGN,
                "The checkpoint %.500s is of another model than '%.100s': %s '%.200s'. Use one saved from this model.",
                source, MODEL_NAME, why, name);
}

static bool is_bfloat16(const tensor *t) { return !strcmp(t->type, "BF16"); }

/* A tool that converts arrays may keep the checksum from before. */
static int wrong_checksum(handle *net, const char *source, const contents *found)
{
    for (const array *kind = states; kind->name; kind++) {
        const tensor *t = bsearch(&(tensor){.name = kind->name}, found->tensors, found->count, sizeof *t, by_name);
        if (t && strcmp(t->type, dtype_names[kind->type]))
            return fail(net, FOREIGN,
                        "The checkpoint %.500s was converted after it was saved: its '%.200s' is %.20s, where the "
                        "model has %s. Use the original, or read its arrays yourself and set each by name.",
                        source, t->name, t->type, dtype_names[kind->type]);
    }
    return damaged(net, source, "wrong checksum");
}

/* A file with bfloat16 was written by another tool, so any checksum in it is of the arrays before they were rounded. */
static int check_integrity(handle *net, const char *source, const contents *found, const char *data, size_t size)
{
    bool converted = false;
    for (size_t i = 0; i < found->count; i++) converted |= is_bfloat16(&found->tensors[i]);
    bool ours = found->crc32 && found->format && *found->format && !found->format[strspn(found->format, "0123456789")];
    if (!ours && !converted)
        return fail(net, FOREIGN, "%.600s is not a pinnion checkpoint. Read its arrays yourself, and set each by name.",
                    source);
    if (ours && strtol(found->format, NULL, 10) > FORMAT)
        return fail(
            net, FOREIGN,
            "The checkpoint %.600s has format %.20s, newer than this library's %d. Rebuild with a newer pinnion.",
            source, found->format, FORMAT);
    crc sum;
    char digits[CRC_DIGITS + 1];
    uint64_t total = 0;
    start_crc(&sum);
    for (const tensor *t = found->tensors; t < found->tensors + found->count; t++) {
        total += t->range[1] - t->range[0];
        if ((uint64_t)t->range[1] > size || total > size) return damaged(net, source, "it is cut short");
        extend_crc(&sum, data + t->range[0], t->range[1] - t->range[0]);
    }
    finish_crc(&sum, digits);
    if (total != size) return damaged(net, source, "it is longer than its header says");
    return !converted && strcmp(digits, found->crc32) ? wrong_checksum(net, source, found) : 0;
}

/* A program that does not train also takes its weights from one that does. */
static bool can_ignore(const char *name)
{
    static const char *const folders[] = {TRAINING_ONLY};
    for (size_t i = 0; STEP_INDEX < 0 && i < sizeof folders / sizeof *folders; i++) {
        size_t length = strlen(folders[i]) - 1; /* one bare array has its folder's name, without the slash */
        if (!strncmp(name, folders[i], length) && (!name[length] || name[length] == '/')) return true;
    }
    return false;
}

/* A bfloat16 is the upper half of a float. */
static char *widen(char *target, const array *kind, const char *halves)
{
    float_mode host = enter_kernels();
    for (int64_t i = 0; i < kind->count; i++) {
        const char single[] = {0, 0, halves[2 * i], halves[2 * i + 1]};
        copy_line(target + i * dtype_bytes[kind->type], kind->type, single, F32, (axis){1, 0, 0});
    }
    leave_kernels(host);
    return target;
}

static int adopt(handle *net, const char *source, const contents *found, const char *data)
{
    if (*IDENTITY && found->identity && *found->identity && strcmp(found->identity, IDENTITY))
        return foreign(net, source, "it was trained on a different problem from that of", MODEL_NAME);
    int next = 0;
    for (const tensor *t = found->tensors; t < found->tensors + found->count; t++) {
        int order = next < STATES ? strcmp(t->name, states[next].name) : -1;
        if (order > 0) break;
        if (order < 0 && can_ignore(t->name)) continue;
        if (order < 0) return foreign(net, source, "it also holds", t->name);
        const array *kind = &states[next];
        bool narrow = is_bfloat16(t) && (kind->type == F32 || kind->type == F64);
        if ((!narrow && strcmp(t->type, dtype_names[kind->type])) || t->rank != kind->rank ||
            memcmp(t->shape, kind->shape, kind->rank * sizeof *kind->shape))
            return foreign(net, source, "it has another shape or type for", t->name);
        if ((size_t)(t->range[1] - t->range[0]) != (narrow ? 2 * (size_t)kind->count : kind->bytes))
            return damaged(net, source, "an array has the wrong size");
        char *target = spare(net->state, next);
        const char *start = data + t->range[0];
        net->pending[next++] = narrow ? widen(target, kind, start) : memcpy(target, start, kind->bytes);
    }
    if (next < STATES) return foreign(net, source, "it has no", states[next].name);
    commit_from_host(net);
    return 0;
}

/* The length of the header, from the first bytes of a checkpoint of `size` bytes. Zero if there is no such header. */
static size_t header_length(const char *start, size_t size)
{
    uint64_t length;
    if (size <= LENGTH_BYTES || start[LENGTH_BYTES] != '{') return 0;
    memcpy(&length, start, sizeof length);
    return length <= size - LENGTH_BYTES && length <= LONGEST_HEADER ? length : 0;
}

static int read_from_memory(handle *net, const char *source, const char *buffer, size_t size)
{
    if (!buffer && size) return fail(net, ARGUMENT, "A null pointer was given for the checkpoint's buffer.");
    int status = require_host(net, "buffer", buffer);
    if (status) return status;
    size_t length = header_length(buffer, size);
    if (!length) return damaged(net, source, "it has no safetensors header");

    char *text = calloc(length + 1, 1);
    contents found = {.tensors = malloc(most_tensors(length) * sizeof(tensor))};
    const char *data = buffer + LENGTH_BYTES + length;
    status = text && found.tensors ? 0 : fail(net, MEMORY, "%s", describe(MEMORY));
    if (!status && !parse_header(memcpy(text, buffer + LENGTH_BYTES, length), &found))
        status = damaged(net, source, "its header cannot be read");
    if (!status) status = check_integrity(net, source, &found, data, size - LENGTH_BYTES - length);
    if (!status) status = adopt(net, source, &found, data);
    free(found.tensors);
    free(text);
    return status;
}

/* Returns how many bytes there were, or -1. */
static ssize_t read_start(int file, char *buffer, size_t size)
{
    size_t total = 0;
    for (ssize_t done = 1; total < size && done; total += done > 0 ? done : 0)
        if ((done = pread(file, buffer + total, size - total, total)) < 0 && errno != EINTR) return -1;
    return total;
}

static int read_from_file(handle *net, const char *path)
{
    if (!path) return fail(net, ARGUMENT, "A null pointer was given for the checkpoint's path.");
    char start[LENGTH_BYTES + 1] = {0}, *buffer = NULL;
    struct stat about;
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t size = file < 0 || fstat(file, &about) ? -1 : read_start(file, start, sizeof start);
    if (size > 0 && header_length(start, about.st_size)) /* so that a large file of another kind is never read */
        size = (buffer = malloc(about.st_size)) ? read_start(file, buffer, about.st_size) : -1;
    int status = size >= 0 ? read_from_memory(net, path, buffer, buffer ? size : 0)
                           : fail(net, FILE_ACCESS,
                                  "Cannot read the checkpoint %.600s: %s. Check the path, or copy the file again.",
                                  path, strerror(errno));
    free(buffer);
    if (file >= 0) close(file);
    return status;
}
