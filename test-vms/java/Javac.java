import com.sun.source.util.JavacTask;
import java.io.IOException;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.stream.Stream;
import javax.tools.JavaCompiler;
import javax.tools.StandardJavaFileManager;
import javax.tools.StandardLocation;
import javax.tools.ToolProvider;

/** The heap of a real program: the JDK's compiler, just before it writes the classes of {@code java.util}. */
final class Javac {
    private Javac() {}

    /** It needs a JDK that comes with its sources. */
    static Object analysis() throws IOException {
        Path archive = Path.of(System.getProperty("java.home"), "lib", "src.zip");
        Path base = FileSystems.newFileSystem(archive).getPath("java.base");
        JavaCompiler compiler = ToolProvider.getSystemJavaCompiler();
        StandardJavaFileManager files = compiler.getStandardFileManager(null, null, null);
        files.setLocationForModule(StandardLocation.PATCH_MODULE_PATH, "java.base", List.of(base));
        try (Stream<Path> tree = Files.walk(base.resolve("java/util"))) {
            List<Path> sources = tree.filter(path -> path.toString().endsWith(".java")).toList();
            JavacTask task = (JavacTask) compiler.getTask(
                    null, files, complaint -> {}, List.of("-proc:none"), null, files.getJavaFileObjectsFromPaths(sources));
            return List.of(task, task.parse(), task.analyze());
        }
    }
}
