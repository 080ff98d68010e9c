import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.RandomAccessFile;
import java.lang.management.BufferPoolMXBean;
import java.lang.management.ManagementFactory;
import java.lang.reflect.Field;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.zip.Deflater;
import java.util.zip.Inflater;

/** Objects that own native memory, and JNI handles. It obeys one order a line, and answers each with one line. */
public final class Natives {
    static final class Cache {
        final Map<Integer, ByteBuffer> pages = new HashMap<>();
    }

    static final class Stream {
        final Deflater deflater = new Deflater();
        final Inflater inflater = new Inflater();
    }

    /** Only its code knows that it owns what is at the address. */
    static final class Table {
        long address;
    }

    static final class Guest {}

    static final Cache CACHE = new Cache();
    /** A view keeps the buffer that it was made from. */
    static final List<java.nio.IntBuffer> VIEWS = new ArrayList<>();
    static final List<Stream> OPEN = new ArrayList<>();
    static final List<Stream> ENDED = new ArrayList<>();
    static final List<Table> TABLES = new ArrayList<>();
    static final Guest GUEST = new Guest();
    static ByteBuffer mapped;
    static ByteBuffer last;

    private Natives() {}

    /** Prints the handles that it has made, and waits for a byte of input. */
    private static native void handles(Object kept, Class<?> type);

    /** Reflection keeps javac from warning of the class. */
    private static long allocate(long bytes) throws ReflectiveOperationException {
        Class<?> unsafe = Class.forName("sun.misc.Unsafe");
        Field instance = unsafe.getDeclaredField("theUnsafe");
        instance.setAccessible(true);
        return (Long) unsafe.getMethod("allocateMemory", long.class).invoke(instance.get(null), bytes);
    }

    private static void add(String what, int bytes) throws Exception {
        if (what.equals("pages")) {
            ByteBuffer page = ByteBuffer.allocateDirect(bytes);
            CACHE.pages.put(CACHE.pages.size(), page);
            CACHE.pages.put(CACHE.pages.size(), page.slice());
        } else if (what.equals("views")) {
            VIEWS.add(ByteBuffer.allocateDirect(bytes).asIntBuffer());
        } else if (what.equals("garbage")) {
            last = ByteBuffer.allocateDirect(bytes);
            last = null;
        } else if (what.equals("tables")) {
            TABLES.add(new Table());
            TABLES.get(TABLES.size() - 1).address = allocate(bytes);
        } else if (what.equals("streams")) {
            Stream open = new Stream();
            Stream ended = new Stream();
            byte[] packed = new byte[1000];
            open.deflater.setInput(new byte[bytes]);
            open.deflater.finish();
            open.inflater.setInput(packed, 0, open.deflater.deflate(packed));
            // Output that does not fit makes it take a window.
            open.inflater.inflate(new byte[10]);
            ended.deflater.end();
            ended.inflater.end();
            OPEN.add(open);
            ENDED.add(ended);
        } else {
            throw new IllegalArgumentException(what);
        }
    }

    private static Object obey(String[] words) throws Exception {
        switch (words[0]) {
            case "map":
                try (RandomAccessFile file = new RandomAccessFile(words[1], "rw")) {
                    mapped = file.getChannel().map(FileChannel.MapMode.READ_WRITE, 0, Long.parseLong(words[2]));
                }
                return "ok";
            case "books":
                BufferPoolMXBean direct = ManagementFactory.getPlatformMXBeans(BufferPoolMXBean.class).stream()
                        .filter(pool -> pool.getName().equals("direct")).findAny().get();
                return direct.getMemoryUsed() + " " + direct.getCount();
            case "gc":
                System.gc();
                return "ok";
            case "handles":
                System.load(words[1]);
                handles(GUEST, Guest.class);
                return "ok";
            default:
                for (int i = Integer.parseInt(words[1]); i > 0; i--) {
                    add(words[0], Integer.parseInt(words[2]));
                }
                return "ok";
        }
    }

    public static void main(String[] arguments) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        System.out.println("ready");
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            System.out.println(obey(line.split(" ")));
        }
    }
}
