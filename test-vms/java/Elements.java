import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;

/**
 * Has native code keep a pointer to an array's elements for longer than it may. The argument is that library's path.
 *
 * <p>Each line of input is answered with the array's address, the pointer, and the address of the variable that has it.
 * Before that, {@code young} makes garbage until the array has moved.
 */
final class Elements {
    static final Object[] ARRAYS = new Object[1];
    static volatile Object garbage;

    private Elements() {}

    public static void main(String[] args) throws IOException {
        System.load(args[0]);
        Addresses.calibrate();
        // The array then lies far above what is allocated just after a collection.
        for (int piece = 0; piece < 4096; piece++) {
            garbage = new byte[1024];
        }
        ARRAYS[0] = new byte[2000];
        keep((byte[]) ARRAYS[0]);
        System.out.println("ready");
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            for (long before = Addresses.of(ARRAYS, 0); line.equals("young") && Addresses.of(ARRAYS, 0) == before; ) {
                garbage = new byte[1024];
            }
            System.out.printf("%#x %#x %#x%n", Addresses.of(ARRAYS, 0), pointer(), variable());
        }
    }

    private static native void keep(byte[] array);

    private static native long pointer();

    private static native long variable();
}
