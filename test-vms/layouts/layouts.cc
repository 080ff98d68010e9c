// C++ declarations of every form that a description may have to name. It prints what tospace should find.
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <vector>

namespace vm {
enum class Colour : std::int8_t { White = -1, Black = 2 };
struct Base { int inherited = 11; virtual ~Base() = default; };
struct Other { long second = 12; };
struct Cell { unsigned tag : 3; int size : 20; Cell *next; Cell *rest[]; };

class Heap : public Base, public Other {
public:
    static Heap *instance;
    static constexpr int kPage = 4096;
    std::atomic<std::uint64_t> count{13};
    Colour colour = Colour::White;
    union { short small = -14; double large; };
    int grid[3][4] = {{}, {}, {0, 15}};
    std::vector<long> items{0, 16};
    Cell *cell = nullptr;
    void collect();
};
Heap *Heap::instance;
__attribute__((noipa)) void Heap::collect() { count++; }

namespace young { long top = 17; }
namespace old { long top = 18; }
namespace { volatile long hidden = 19; }
thread_local long mine = 20;
} // namespace vm

alignas(8) char arena[48];

int main() {
    vm::Heap *heap = vm::Heap::instance = new vm::Heap;
    heap->cell = reinterpret_cast<vm::Cell *>(arena);
    heap->cell->tag = 5;
    heap->cell->size = -21;
    heap->cell->next = heap->cell->rest[3] = heap->cell;
    vm::hidden = vm::hidden + vm::mine - vm::Heap::kPage + 4076;
    std::printf("ready %p\n", static_cast<void *>(arena));
    std::fflush(stdout);
    std::getchar();
    heap->collect();
}
