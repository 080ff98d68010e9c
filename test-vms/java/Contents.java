import java.util.*;
import java.util.concurrent.*;

/** Holds one of each of the JDK's collections, and prints what each has by its own iterator. */
public class Contents {
    enum Colour { RED, GREEN, BLUE }

    /** Equal hashes make a bucket a tree. */
    static final class Clash implements Comparable<Clash> {
        final int id;

        Clash(int id) { this.id = id; }

        @Override public int hashCode() { return 7; }

        @Override public boolean equals(Object other) { return other == this; }

        @Override public int compareTo(Clash other) { return id - other.id; }
    }

    /** Its fields have the names of a HashMap's own. */
    @SuppressWarnings("serial")
    static final class Hiding extends HashMap<Object, Object> {
        int size = -5;
        String table = "mine";
    }

    interface Priced {}

    static class Item implements Priced {
        final int id;
        final String name;
        final Colour colour;
        final Long weight;
        final double price;
        final Item parent;
        final List<String> tags = new ArrayList<>();

        Item(int id, Item parent) {
            this.id = id;
            this.parent = parent;
            name = "item " + id;
            colour = Colour.values()[id % 3];
            weight = 1000L * id;
            price = id / 2.0;
            tags.add(id % 2 == 0 ? "even" : "odd");
        }
    }

    static final class Gift extends Item {
        Gift(int id) { super(id, null); }
    }

    static final class North { static String twin = "north"; }

    static final class Far { static final class North { static String twin = "far north"; } }

    static final Map<String, Object> ALL = new LinkedHashMap<>();
    static final Map<String, Item> CACHE = new ConcurrentHashMap<>();
    static final List<Object> KEPT = new ArrayList<>();
    static final byte[] TEXT = "GET /caf\u00e9\r\n".getBytes(java.nio.charset.StandardCharsets.UTF_8);
    static final byte[] BINARY = {0, 1, -1};
    static long count = -12;

    /** Enough entries to grow it, with some taken out again, so that a ring wraps and dead nodes stay linked. */
    static <C extends Collection<Object>> C fill(C collection) {
        for (int i = 0; i < 60; i++) {
            collection.add("e" + i * 7 % 61);
            if (i % 3 == 2) collection.remove(collection.iterator().next());
        }
        collection.remove("e" + 50 * 7 % 61);
        if (collection instanceof Deque) {
            for (int i = 0; i < 3; i++) ((Deque<Object>) collection).addFirst("front" + i);
        }
        return collection;
    }

    static <M extends Map<Object, Object>> M fill(M map) {
        for (int i = 0; i < 60; i++) map.put(("k" + i * 7 % 61).intern(), i);
        for (int i = 0; i < 60; i += 4) map.remove(("k" + i).intern());
        KEPT.addAll(map.keySet());
        return map;
    }

    static <M extends Map<Object, Object>> M withNulls(M map) {
        fill(map).put(null, "no key");
        map.put("no value", null);
        return map;
    }

    static <M extends Map<Object, Object>> M withTree(M map) {
        for (int i = 0; i < 30; i++) fill(map).put(new Clash(i), i);
        return map;
    }

    /** {@code List.of} and its kin, or a list where the JDK has none. */
    static Object of(Class<?> type, Object... items) throws ReflectiveOperationException {
        try {
            return type.getMethod("of", Collections.nCopies(items.length, Object.class).toArray(new Class<?>[0])).invoke(null, items);
        } catch (NoSuchMethodException absent) {
            return Arrays.asList(items);
        }
    }

    static void add(Object... collections) {
        for (Object collection : collections) ALL.put(ALL.size() + " " + collection.getClass().getName(), collection);
    }

    static void make() throws ReflectiveOperationException {
        List<Object> list = fill(new ArrayList<>());
        list.add(null);
        add(list, new ArrayList<>(), fill(new Vector<>()), fill(new Stack<>()), new LinkedList<>(list));
        add(fill(new CopyOnWriteArrayList<>()), Arrays.asList(1, null, 2.5, 'c'), list.subList(3, 20).subList(2, 5));
        add(new LinkedList<>(list).subList(3, 20).subList(2, 5), Collections.nCopies(3, "x"), Collections.emptyList());
        add(Collections.singletonList("x"), Collections.unmodifiableList(Collections.synchronizedList(list)));
        add(of(List.class), of(List.class, 1), of(List.class, 1, 2), of(List.class, 1, 2, 3));
        add(((List<?>) of(List.class, 1, 2, 3, 4)).subList(1, 3));

        add(fill(new HashSet<>()), fill(new LinkedHashSet<>()), fill(new TreeSet<>()), fill(new CopyOnWriteArraySet<>()));
        add(fill(new ConcurrentSkipListSet<>()), fill(ConcurrentHashMap.newKeySet()), Collections.singleton(1));
        add(fill(Collections.newSetFromMap(new IdentityHashMap<>())), Collections.unmodifiableSet(fill(new HashSet<>())));
        add(EnumSet.of(Colour.RED, Colour.BLUE), EnumSet.of(Character.UnicodeScript.LATIN, Character.UnicodeScript.UNKNOWN));
        add(of(Set.class, 1), of(Set.class, 1, 2), of(Set.class, 1, 2, 3), Collections.emptySet());

        add(fill(new ArrayDeque<>()), fill(new PriorityQueue<>()), fill(new PriorityBlockingQueue<>()));
        add(fill(new ArrayBlockingQueue<>(45)), fill(new LinkedBlockingQueue<>()), fill(new LinkedBlockingDeque<>()));
        add(fill(new ConcurrentLinkedQueue<>()), fill(new ConcurrentLinkedDeque<>()), fill(new LinkedTransferQueue<>()));
        add(new ConcurrentLinkedQueue<>(), new LinkedTransferQueue<>(), new SynchronousQueue<>(), new DelayQueue<>());
        ScheduledThreadPoolExecutor timers = new ScheduledThreadPoolExecutor(0, task -> null);
        for (int i = 0; i < 3; i++) timers.schedule(() -> {}, 9 - i, TimeUnit.DAYS);
        add(timers.getQueue());

        Map<Object, Object> recent = withNulls(new LinkedHashMap<>(4, 0.75f, true));
        recent.get("k7");
        Map<Colour, Object> colours = new EnumMap<>(Collections.singletonMap(Colour.BLUE, 1));
        colours.put(Colour.RED, null);
        add(withNulls(withTree(new HashMap<>())), new HashMap<>(), recent, fill(new Hashtable<>()), fill(new TreeMap<>()));
        add(withTree(new ConcurrentHashMap<>()), new ConcurrentHashMap<>(), fill(new ConcurrentSkipListMap<>()));
        add(new ConcurrentSkipListMap<>(), withNulls(new IdentityHashMap<>()), withNulls(new WeakHashMap<>()), colours);
        add(fill(new Properties()), fill(new Hiding()));
        add(of(Map.class), of(Map.class, 1, 2), of(Map.class, 1, 2, 3, 4), Collections.emptyMap());
        add(Collections.singletonMap(1, 2), Collections.synchronizedMap(recent), recent.keySet(), recent.values());
        add(fill(new TreeMap<>()).keySet(), fill(new HashMap<>()).values(), halfResized());

        for (int i = 0; i < 100; i++) CACHE.put("k" + i, i < 90 ? new Item(i, CACHE.get("k" + (i - 1))) : new Gift(i));
    }

    /** A map whose resizing thread waits for ever for the lock of one bucket. */
    static Map<Object, Object> halfResized() {
        Map<Object, Object> map = new ConcurrentHashMap<>();
        for (int i = 0; i < 11; i++) map.put(i, i);
        Thread holder = new Thread(() -> map.compute(3, (key, value) -> {
            while (true) java.util.concurrent.locks.LockSupport.park();
        }));
        startUntil(holder, Thread.State.WAITING);
        startUntil(new Thread(() -> map.put(30, 30)), Thread.State.BLOCKED);
        return map;
    }

    static void startUntil(Thread thread, Thread.State state) {
        thread.setDaemon(true);
        thread.start();
        while (thread.getState() != state) Thread.yield();
    }

    /** As tospace gives a value's text, or else its type. */
    static String spell(Object value) {
        if (value instanceof String) return "\"" + value + "\"";
        if (value instanceof Character) return "'" + value + "'";
        return value == null || value instanceof Number || value instanceof Enum ? "" + value : value.getClass().getName();
    }

    public static void main(String[] args) throws Exception {
        make();
        KEPT.addAll(Arrays.asList(North.twin, Far.North.twin));
        for (Map.Entry<String, Object> each : ALL.entrySet()) {
            StringJoiner line = new StringJoiner("\t").add(each.getKey());
            if (each.getValue() instanceof Map) {
                ((Map<?, ?>) each.getValue()).entrySet().forEach(it -> line.add(spell(it.getKey()) + "=" + spell(it.getValue())));
            } else {
                for (Object element : (Collection<?>) each.getValue()) line.add(spell(element));
            }
            System.out.println(line);
        }
        System.gc();
        System.out.println("ready");
        System.in.read();
    }
}
