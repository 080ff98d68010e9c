import java.io.File;
import java.io.IOException;
import java.util.Arrays;
import java.util.Map;
import java.util.TreeMap;
import org.graalvm.visualvm.lib.jfluid.heap.FieldValue;
import org.graalvm.visualvm.lib.jfluid.heap.Heap;
import org.graalvm.visualvm.lib.jfluid.heap.HeapFactory;
import org.graalvm.visualvm.lib.jfluid.heap.Instance;

/** {@code java Instances FILE CLASS...} prints a line for each instance in an HPROF file, as VisualVM reads it. */
final class Instances {
    private Instances() {}

    public static void main(String[] args) throws IOException {
        Heap heap = HeapFactory.createHeap(new File(args[0]));
        StringBuilder text = new StringBuilder();
        for (String name : Arrays.copyOfRange(args, 1, args.length)) {
            for (Instance instance : heap.getJavaClassByName(name).getInstances()) {
                // The order of fields in a dump differs between JDKs.
                Map<String, String> fields = new TreeMap<>();
                for (FieldValue field : instance.getFieldValues()) {
                    fields.put(field.getField().getName(), field.getValue());
                }
                text.append("0x" + Long.toHexString(instance.getInstanceId()) + " " + name);
                // Only the JVM's own handles hold some of the JDK's objects, and its dump leaves those roots out.
                if (!name.startsWith("java.")) {
                    text.append(" retains " + instance.getRetainedSize());
                }
                text.append(": " + fields + "\n");
            }
        }
        System.out.print(text);
    }
}
