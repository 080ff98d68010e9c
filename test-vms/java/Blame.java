import java.io.InputStream;
import java.lang.invoke.MethodHandles;
import java.lang.ref.SoftReference;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.locks.LockSupport;

/** For {@code Shop}'s {@code call}: objects that have several paths, or whose classes have one name. */
final class Blame {
    static final class Link {
        final Object next;

        Link(Object next) {
            this.next = next;
        }
    }

    /** Held by a soft reference, and by a longer strong chain. */
    static final class Cached {}

    /** Held by a frame, and by a longer chain from a static field. */
    static final class Borrowed {}

    static final class OnlySoft {}

    static final class PerClass {}

    static final class Tag {}

    static final class Value {}

    /** Defined again by loaders of its own. */
    public static final class Plugin {
        public static long[] table;

        public Plugin() {}
    }

    static final class Loader extends ClassLoader {
        Loader(String name) {
            super(name, null);
        }

        Class<?> define(byte[] code) {
            return defineClass(null, code, 0, code.length);
        }
    }

    static final ClassValue<PerClass> PER_CLASS = new ClassValue<>() {
        @Override
        protected PerClass computeValue(Class<?> type) {
            return new PerClass();
        }
    };
    static final Map<String, List<Object>> BY_NAME = new HashMap<>();
    static final List<Object> TAGS = new ArrayList<>();
    static final List<Object> PLUGINS = new ArrayList<>();
    static final List<Object> HIDDEN = new ArrayList<>();
    static Object soft;
    static Object onlySoft;
    static Link strong;
    static Link lasting;
    static Object sink;

    private Blame() {}

    static String build(String unused) throws Exception {
        Cached cached = new Cached();
        soft = new SoftReference<>(cached);
        strong = new Link(new Link(new Link(cached)));
        onlySoft = new SoftReference<>(new OnlySoft());
        PER_CLASS.get(String.class);
        for (int i = 0; i < 50; i++) {
            BY_NAME.put(reversed(i + "-yek-terces"), new ArrayList<>(List.of(new Tag(), i == 7 ? new Value() : new Tag())));
            TAGS.add(i < 20 ? new Tag() : null);
        }
        byte[] code;
        try (InputStream input = Blame.class.getResourceAsStream("Blame$Plugin.class")) {
            code = input.readAllBytes();
        }
        for (int instances : new int[] {1, 20, 300}) {
            Class<?> plugin = new Loader("app-" + instances).define(code);
            plugin.getField("table").set(null, new long[100_000]);
            for (int i = 0; i < instances; i++) {
                PLUGINS.add(plugin.getConstructor().newInstance());
            }
        }
        for (int i = 0; i < 5; i++) {
            HIDDEN.add(MethodHandles.lookup().defineHiddenClass(hidden(), true).lookupClass().getConstructor().newInstance());
        }
        CountDownLatch holding = new CountDownLatch(1);
        Shop.start(() -> {
            Borrowed borrowed = new Borrowed();
            lasting = new Link(new Link(borrowed));
            holding.countDown();
            while (sink == null) {
                LockSupport.park();
            }
            sink = borrowed;
        }).setName(reversed("daerht-terces"));
        holding.await();
        return "ok";
    }

    /** Makes one entry of the map a suspect. */
    static String hoard(String unused) {
        for (int i = 0; i < 1000; i++) {
            BY_NAME.get(reversed("3-yek-terces")).add(new byte[4000]);
        }
        return "ok";
    }

    static final Map<Integer, SoftReference<byte[]>> PAGES = new HashMap<>();

    /** Makes two suspects: a cache of soft references, and a local variable of 12 threads. */
    static String spread(String unused) throws Exception {
        for (int i = 0; i < 2000; i++) {
            PAGES.put(i, new SoftReference<>(new byte[4000]));
        }
        CountDownLatch holding = new CountDownLatch(12);
        for (int i = 0; i < 12; i++) {
            Shop.start(() -> buffer(holding));
        }
        holding.await();
        return "ok";
    }

    private static void buffer(CountDownLatch holding) {
        byte[] buffer = new byte[400_000];
        holding.countDown();
        while (sink == null) {
            LockSupport.park();
        }
        sink = buffer;
    }

    /** The template of hidden classes. */
    public static final class Template {
        public Template() {}
    }

    private static byte[] hidden() throws Exception {
        try (InputStream input = Blame.class.getResourceAsStream("Blame$Template.class")) {
            return input.readAllBytes();
        }
    }

    private static String reversed(String text) {
        return new StringBuilder(text).reverse().toString();
    }
}
