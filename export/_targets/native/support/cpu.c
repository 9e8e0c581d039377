/* The processor: whether it can run the kernels, and its floating-point mode while they run.

   Kernels may overflow or make NaN in lanes that they then discard, so the host's traps are masked, and its flags are
   put back afterwards. The mode is also fixed, so that results do not depend on how the host was compiled. */
#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

typedef unsigned float_mode;

/* Denormals are flushed, as in IREE's own runtime. The mode is a constant: one made from the host's stalls for 50 ns. */
static inline float_mode enter_kernels(void)
{
    enum { INEXACT = 0x0020, DENORMALS_ARE_ZERO = 0x0040, ALL_MASKED = 0x1f80, FLUSH_TO_ZERO = 0x8000 };
    float_mode host = _mm_getcsr();
    _mm_setcsr(INEXACT | DENORMALS_ARE_ZERO | ALL_MASKED | FLUSH_TO_ZERO);
    return host;
}

static inline void leave_kernels(float_mode host) { _mm_setcsr(host); }

/* The registers that the operating system saves. An instruction set is of no use without its registers. */
static unsigned saved_registers(void)
{
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_OSXSAVE)) return 0;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return eax;
}

static bool cpu_is_able(void)
{
    static const struct {
        unsigned leaf, subleaf, bits[4];
    } needs[] = {CPU_NEEDS};
    for (size_t i = 0; i < sizeof needs / sizeof *needs; i++) {
        unsigned has[4];
        if (!__get_cpuid_count(needs[i].leaf, needs[i].subleaf, has, has + 1, has + 2, has + 3)) return false;
        for (int j = 0; j < 4; j++)
            if (needs[i].bits[j] & ~has[j]) return false;
    }
    return !(CPU_REGISTERS & ~saved_registers());
}

#else
#include <fenv.h>
#include <sys/auxv.h>

typedef fenv_t float_mode;

static inline float_mode enter_kernels(void)
{
    float_mode host;
    fegetenv(&host);
    fesetenv(FE_DFL_ENV);
    return host;
}

static inline void leave_kernels(float_mode host) { fesetenv(&host); }

static bool cpu_is_able(void)
{
    static const unsigned long needs[] = {CPU_NEEDS};
    return !(needs[0] & ~getauxval(AT_HWCAP)) && !(needs[1] & ~getauxval(AT_HWCAP2));
}
#endif
