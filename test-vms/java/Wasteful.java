import java.lang.management.ManagementFactory;
import java.util.*;
import java.util.function.Supplier;

/** Wastes memory in each way, and prints how many objects and bytes, by the JVM's count of what it allocates. */
public class Wasteful {
    static final int CUSTOMERS = 3000;

    static final class Customer {
        String city, unique, alias;
        int[] weights;
        Set<String> tags;
        List<String> notes, orders, full;
        Long visits;
        Customer next;
    }

    static Customer first;
    static final Map<String, Double> PRICES = new TreeMap<>();
    static Object kept;

    /** The bytes that making one takes. The first time loads classes. */
    static long size(Supplier<Object> make) {
        com.sun.management.ThreadMXBean threads = (com.sun.management.ThreadMXBean) ManagementFactory.getThreadMXBean();
        long id = Thread.currentThread().getId();
        kept = make.get();
        threads.getThreadAllocatedBytes(id);
        // Asking may allocate too.
        long start = threads.getThreadAllocatedBytes(id), before = threads.getThreadAllocatedBytes(id);
        kept = make.get();
        long bytes = threads.getThreadAllocatedBytes(id) - before - (before - start);
        kept = null;
        return bytes;
    }

    static void report(String kind, String holder, long count, long bytes) {
        System.out.println(kind + " " + holder + " " + count + " " + bytes);
    }

    public static void main(String[] args) throws Exception {
        char[][] cities = {{'O', 's', 'l', 'o', '!'}, {'B', 'e', 'r', 'n', '!'}, {'R', 'i', 'g', 'a', '!'}};
        for (int i = 0; i < CUSTOMERS; i++) {
            Customer customer = new Customer();
            customer.city = new String(cities[i % 3]);
            customer.unique = "customer " + i;
            customer.alias = new String("shares its characters");
            customer.weights = new int[] {71, 72, 73, i % 5};
            customer.tags = new HashSet<>();
            customer.notes = new ArrayList<>(8);
            customer.orders = new ArrayList<>(50);
            customer.orders.add(customer.unique);
            customer.full = new ArrayList<>(Arrays.asList(customer.unique));
            customer.visits = 1000L + i;
            customer.next = first;
            first = customer;
            PRICES.put(customer.unique, i + 0.5);
            // Garbage is no waste.
            kept = new String(cities[0]);
        }
        String field = "Wasteful$Customer.";
        long n = CUSTOMERS, slot = (size(() -> new Object[64]) - size(() -> new Object[0])) / 64;
        report("duplicate-strings", field + "city", n - 3, (n - 3) * size(() -> new String(cities[0])));
        report("duplicate-strings", field + "alias", n, n * size(() -> new String("shares its characters")));
        report("duplicate-arrays", field + "weights", n - 5, (n - 5) * size(() -> new int[4]));
        report("empty-collections", field + "tags", n, n * size(HashSet::new));
        report("empty-collections", field + "notes", n, n * size(() -> new ArrayList<>(8)));
        report("sparse-collections", field + "orders", n, n * 49 * slot);
        report("boxes", field + "visits", n, n * size(() -> 1000L));
        report("boxes", "Wasteful.PRICES", n, n * size(() -> 0.5));
        System.out.println("ready");
        System.in.read();
    }
}
