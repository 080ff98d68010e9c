import java.io.IOException;
import java.io.StringWriter;
import java.lang.ref.WeakReference;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.LinkedList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import javax.tools.JavaCompiler;
import javax.tools.JavaFileObject;
import javax.tools.SimpleJavaFileObject;
import javax.tools.ToolProvider;

/** Rarer things for {@link Shop} to do, by its order {@code call Extras.METHOD [WORD]}. */
final class Extras {
    enum Planet {
        EARTH {
            @Override
            public String toString() {
                return "home";
            }
        }
    }

    static final class Primitives {
        boolean yes = true;
        char letter = '\u00e9';
        byte tiny = -2;
        short small = -300;
        int middling = -70_000;
        long huge = Long.MIN_VALUE;
        float tenth = 0.1f;
        double undefined = Double.NaN;
        List<String> nothing;
    }

    /** Copied under other names, into loaders of their own. */
    public static final class Guest0000 {
        Object friend = "guest";
    }

    static Object[] samples = {
        "plain", "\u4f60\u597d \ud83d\ude00", "a\"b\n\u001b", 42, -7L, 2.5, 'x', true, Planet.EARTH, String.class,
        new StringBuilder(64).append("built"), new int[] {1, -2, 3}, new String[] {"a", null}, new char[0],
        new long[][] {{}}, new Primitives(), new WeakReference<>("weak"),
    };
    static Object[] guests = {};
    static Object kept;

    private static Thread pinner;

    private Extras() {}

    /** Replaces the guests by 50 new ones, each of a class of its own whose name ends in four digits from FIRST on. */
    static String invite(String first) throws IOException, ReflectiveOperationException {
        String original = new String(Shop.classFile("Extras$Guest0000"), StandardCharsets.ISO_8859_1);
        guests = new Object[50];
        for (int i = 0; i < guests.length; i++) {
            String name = "Guest" + (Integer.parseInt(first) + i);
            byte[] bytes = original.replace("Guest0000", name).getBytes(StandardCharsets.ISO_8859_1);
            Class<?> type = new ClassLoader() {
                Class<?> define() {
                    return defineClass(null, bytes, 0, bytes.length);
                }
            }.define();
            guests[i] = type.getConstructor().newInstance();
        }
        return "ok";
    }

    static String dismiss(String unused) {
        guests = new Object[0];
        return "ok";
    }

    /** Has the JDK's compiler analyse a small program, and keeps all that it built. */
    static String compile(String unused) throws ReflectiveOperationException {
        JavaFileObject source = new SimpleJavaFileObject(URI.create("string:///A.java"), JavaFileObject.Kind.SOURCE) {
            @Override
            public CharSequence getCharContent(boolean ignoreErrors) {
                return "import java.util.*; class A { long f(List<String> l) { return l.stream().count(); } }";
            }
        };
        JavaCompiler compiler = ToolProvider.getSystemJavaCompiler();
        Object task = compiler.getTask(new StringWriter(), null, null, null, null, Arrays.asList(source));
        // JDK 8 has this class in a loader of its own.
        Class<?> type = compiler.getClass().getClassLoader().loadClass("com.sun.source.util.JavacTask");
        kept = Arrays.asList(task, type.getMethod("analyze").invoke(task));
        return "ok";
    }

    /** Parks COUNT virtual threads, each with a receipt that only its frames hold. */
    static String park(String count) throws ReflectiveOperationException, InterruptedException {
        List<Thread> threads = new ArrayList<>();
        for (int i = 0; i < Integer.parseInt(count); i++) {
            int depth = i % 20;
            Runnable work = () -> descend(depth, new Shop.Receipt());
            threads.add((Thread) Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, work));
        }
        for (Thread thread : threads) {
            while (thread.getState() != Thread.State.WAITING) {
                Thread.sleep(1);
            }
        }
        kept = threads;
        return "ok";
    }

    private static long descend(int depth, Shop.Receipt receipt) {
        while (depth == 0) {
            LockSupport.park();
        }
        return descend(depth - 1, receipt) + receipt.total;
    }

    /** Makes a new array the only guest, and holds it in a JNI critical section, by the library at PATH, until {@link #unpin}. */
    static String pin(String path) throws InterruptedException {
        System.load(path);
        byte[] array = new byte[64];
        guests = new Object[] {array};
        pinner = Shop.start(() -> hold(array));
        while (!isHeld()) {
            Thread.sleep(1);
        }
        return "ok";
    }

    static String unpin(String unused) throws InterruptedException {
        letGo();
        pinner.join();
        return "ok";
    }

    /** Locks a new object for good, by the library at PATH. Only its monitor and {@link #kept}, weakly, then lead to it. */
    static String lockAndForget(String path) {
        System.load(path);
        Object object = new Locked();
        // An object that has a hash cannot be biased, so JNI inflates its monitor.
        object.hashCode();
        enter(object);
        kept = new WeakReference<>(object);
        return "ok";
    }

    static String isKept(String unused) {
        return String.valueOf(((WeakReference<?>) kept).get() != null);
    }

    /** Has the JVM make the MXBeans of its memory pools and managers, and counts the pools. */
    static String pools(String unused) {
        java.lang.management.ManagementFactory.getMemoryManagerMXBeans();
        return String.valueOf(java.lang.management.ManagementFactory.getMemoryPoolMXBeans().size());
    }

    static final Map<String, List<Integer>> SHELVES = new LinkedHashMap<>();

    /** Fills so many shelves, each with its number and the square of that. */
    static String shelve(String count) {
        for (int i = 0; i < Integer.parseInt(count); i++) {
            SHELVES.put("shelf " + i, new LinkedList<>(Arrays.asList(i, i * i)));
        }
        return "ok";
    }

    private static final class Locked {}

    private static native void enter(Object object);

    private static native void hold(byte[] array);

    private static native boolean isHeld();

    private static native void letGo();
}
