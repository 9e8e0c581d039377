/* Whether the caller's arrays share memory. It is exact, since sections of one array may interleave and share none. */

enum { FIELD_AXES = MOST_AXES + POINT_AXES - 1 };

typedef struct {
    int64_t stride, last; /* in bytes, and not negative; the last index */
} term;

/* An array's elements, of `width` bytes, start at `low` plus a multiple of each stride, and end before `high`. */
typedef struct {
    int64_t low, high, width;
    int rank;
    term terms[FIELD_AXES];
} footprint;

static inline void add_term(footprint *f, int64_t stride, int64_t count)
{
    int64_t reach = stride * f->width * (count - 1);
    f->low += least(reach, 0), f->high -= least(-reach, 0);
    f->terms[f->rank++] = (term){llabs(stride * f->width), count - 1};
}

SPECIALISED void find_footprint(footprint *f, const array *kind, const view *host, int64_t rows)
{
    int64_t width = dtype_bytes[type_of(kind, host)];
    int64_t bytes = host->data ? (kind->rows ? rows : 1) * kind->count * width : 0;
    int rank = host->strides && bytes ? kind->rows + kind->rank - kind->pairs : 0;
    f->rank = 0, f->width = rank ? width << kind->pairs : bytes;
    f->low = (intptr_t)host->data, f->high = f->low + f->width;
#pragma GCC unroll 4
    for (int i = host->points != NULL; i < rank; i++)
        add_term(f, host->strides[i], i < kind->rows ? rows : kind->shape[i - kind->rows]);
    for (int i = 0; rank && host->points && i < POINT_AXES; i++)
        add_term(f, host->points->strides[i], host->points->counts[i]);
}

static inline bool ranges_meet(const footprint *a, const footprint *b) { return a->low < b->high && b->low < a->high; }

/* Whether each axis steps over all the finer ones, as in any section of an array. */
SPECIALISED bool is_nested(const footprint *f)
{
    bool nested = true;
#pragma GCC unroll 4
    for (int i = 0; i < f->rank; i++) {
        int64_t finer = f->width;
#pragma GCC unroll 4
        for (int j = 0; j < f->rank; j++)
            if (j != i && f->terms[j].stride <= f->terms[i].stride) finer += f->terms[j].stride * f->terms[j].last;
        nested &= !f->terms[i].last || f->terms[i].stride >= finer;
    }
    return nested;
}

/* The quick answer for nearly every call: no output is near any other array. */
SPECIALISED bool are_apart(const entry *e, int64_t rows, const view *arrays)
{
    footprint places[MOST_PARAMETERS];
#pragma GCC unroll 4
    for (int i = 0; i < e->parameter_count; i++) {
        find_footprint(&places[i], e->parameters[i].value, &arrays[i], rows);
        if (!e->parameters[i].output) continue;
        if (!is_nested(&places[i])) return false;
#pragma GCC unroll 4
        for (int j = 0; j < i; j++)
            if (ranges_meet(&places[i], &places[j])) return false;
    }
    return true;
}

/* Whether some multiples of the terms, which come largest first and add up to `most` at most, fall in [low, high]. */
static bool can_sum(const term *t, int count, int64_t most, int64_t low, int64_t high)
{
    if (high < 0 || low > most) return false;
    if (!count || !t->stride) return true;
    int64_t rest = most - t->stride * t->last, step = t->stride;
    for (int64_t sum = low > rest ? (low - rest + step - 1) / step * step : 0; sum <= least(high, most - rest);
         sum += step)
        if (can_sum(t + 1, count - 1, rest, low - sum, high - sum)) return true;
    return false;
}

/* Counts up from the start of `a` and down from the end of `b`, and asks if the two can arrive at one byte. */
static bool meet(const footprint *a, const footprint *b)
{
    if (!a->width || !b->width) return false;
    term terms[2 * FIELD_AXES];
    int count = 0;
    int64_t most = 0, distance = b->high - 1 - a->low;
    for (int i = 0; i < a->rank + b->rank; i++) {
        term t = i < a->rank ? a->terms[i] : b->terms[i - a->rank];
        int place = 0;
        while (place < count && terms[place].stride > t.stride) place++;
        if (place == count || terms[place].stride != t.stride) {
            for (int j = count++; j > place; j--) terms[j] = terms[j - 1];
            terms[place] = (term){t.stride, 0};
        }
        terms[place].last += t.last;
        most += t.stride * t.last;
    }
    return can_sum(terms, count, most, distance - (a->width - 1) - (b->width - 1), distance);
}

/* Along each axis in turn, whether the first slice meets the later ones. */
static bool meets_itself(footprint first)
{
    while (first.rank) {
        footprint later = first;
        term t = first.terms[--first.rank];
        first.high -= t.stride * t.last;
        later.low += t.stride, later.terms[first.rank].last--;
        if (t.last && meet(&first, &later)) return true;
    }
    return false;
}

/* Outputs that share memory cannot all be right, so that is a status. `at_risk` is set for each input whose rows an
   output may overwrite before they are read. An input with no rows is read first, unless it is on a grid. */
static int find_overlaps(handle *net, const entry *e, int64_t rows, const view *arrays, bool *at_risk)
{
    footprint places[MOST_PARAMETERS];
    for (int i = 0; i < e->parameter_count; i++) {
        const parameter *p = &e->parameters[i];
        find_footprint(&places[i], p->value, &arrays[i], rows);
        if (!p->output) continue;
        if (meets_itself(places[i]))
            return fail(net, ARGUMENT,
                        "%s was given strides that put two elements of '%.200s' in one place. Check its leading "
                        "dimension.",
                        e->name, p->value->name);
        for (int j = 0; j < i; j++) {
            const parameter *other = &e->parameters[j];
            bool read_late = other->extent_count || (other->value->rows && p->value->rows);
            if (!(other->output || read_late) || !meet(&places[i], &places[j])) continue;
            if (other->output)
                return fail(net, ARGUMENT,
                            "%s was given outputs '%.200s' and '%.200s' that overlap. Give each its own memory.",
                            e->name, other->value->name, p->value->name);
            at_risk[j] = true;
        }
    }
    return 0;
}
