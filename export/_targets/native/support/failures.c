/* What a failure says. */

__attribute__((format(printf, 3, 4), cold)) static int fail(handle *net, int status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(net->detail, sizeof net->detail, format, arguments);
    va_end(arguments);
    return status;
}

static const char *describe(int status)
{
    return status >= 0 && status < (int)(sizeof messages / sizeof *messages) ? messages[status] : "Unknown status.";
}
