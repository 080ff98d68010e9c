import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetAddress;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.logging.Level;
import java.util.logging.Logger;
import org.apache.catalina.connector.Connector;
import org.apache.catalina.core.StandardContext;
import org.apache.catalina.startup.Tomcat;
import org.apache.tomcat.util.modeler.Registry;

/** {@code java TomcatService WEBAPP} runs Tomcat with the application in that folder, under a loader of its own. */
public final class TomcatService extends Service {
    private final Tomcat tomcat = new Tomcat();
    private final Connector connector = new Connector();
    private final String webapp;
    private StandardContext context;

    private TomcatService(String webapp) {
        this.webapp = webapp;
    }

    public static void main(String[] args) {
        orExit(() -> new TomcatService(args[0]).run());
    }

    private void run() throws Exception {
        Logger.getLogger("").setLevel(Level.SEVERE);
        Registry.disableRegistry();
        tomcat.setBaseDir("tomcat");
        connector.setPort(0);
        connector.setProperty("address", "127.0.0.1");
        connector.setProperty("maxThreads", "10");
        connector.setProperty("maxKeepAliveRequests", "-1");
        connector.setProperty("connectionTimeout", "-1");
        tomcat.setConnector(connector);
        deploy();
        tomcat.start();
        serve(connector.getLocalPort());
    }

    /** Registers the servlet by hand, which spares start-up the XML parser and the scan of jars. */
    private void deploy() {
        context = new StandardContext();
        context.setPath("");
        context.setDocBase(webapp);
        context.addLifecycleListener(new Tomcat.FixContextListener());
        Tomcat.addServlet(context, "shop", "shop.ShopServlet");
        context.addServletMappingDecoded("/*", "shop");
        tomcat.getHost().addChild(context);
    }

    @Override
    Client connect() throws IOException {
        return new Browser();
    }

    private final class Browser implements Client {
        private final Socket socket = new Socket(InetAddress.getLoopbackAddress(), connector.getLocalPort());
        private final BufferedReader input =
                new BufferedReader(new InputStreamReader(socket.getInputStream(), StandardCharsets.US_ASCII));

        Browser() throws IOException {}

        /** Every page is one line. */
        private void get(String path) throws IOException {
            String request = "GET " + path + " HTTP/1.1\r\nHost: localhost\r\n\r\n";
            socket.getOutputStream().write(request.getBytes(StandardCharsets.US_ASCII));
            String status = input.readLine();
            if (!status.startsWith("HTTP/1.1 200")) {
                throw new IOException(path + ": " + status);
            }
            for (String header = status; !header.isEmpty(); ) {
                header = input.readLine();
            }
            input.readLine();
        }

        @Override
        public void request(long number) throws IOException {
            get("/browse?count=" + (100 + number % 100));
        }

        @Override
        public void plant(String leak, int count) throws IOException {
            // Small requests, so that every worker thread serves some.
            int step = leak.equals("local") ? count : leak.equals("sessions") || leak.equals("loaders") ? 1 : 10;
            for (int left = count; left > 0; left -= step) {
                get("/" + leak + "?count=" + Math.min(step, left));
                if (leak.equals("loaders")) {
                    tomcat.getHost().removeChild(context);
                    deploy();
                }
            }
        }

        @Override
        public void close() throws IOException {
            socket.close();
        }
    }
}
