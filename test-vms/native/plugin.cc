// A library that is loaded after tracking has begun. LEAKER names the function that leaks.
#include <cstdint>
#include <cstdlib>
#include <new>

struct alignas(256) Wide {
    char bytes[512];
};

// Leaks 1,000 + 24 + 512 bytes in three blocks.
extern "C" __attribute__((noipa)) void LEAKER() {
    void *volatile sink;
    sink = new char[1000];
    sink = new (std::nothrow) char[24];
    sink = new Wide;
    sink = new Wide;
    delete static_cast<Wide *>(sink);
    sink = new char[77];
    delete[] static_cast<char *>(sink);
}

extern "C" void plugin(long count) {
#ifdef THROWS
    try {
        void *volatile sink = ::operator new(PTRDIFF_MAX);
        (void)sink;
        std::abort();
    } catch (const std::bad_alloc &) {
    }
#endif
    while (count-- > 0) LEAKER();
}
