package shop;

import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import library.Plugins;

/** {@code /browse} keeps nothing for long. Each other path leaks {@code count} items in its own way. */
public final class ShopServlet extends HttpServlet {
    private static final long serialVersionUID = 1;

    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
        int count = Integer.parseInt(request.getParameter("count"));
        String path = request.getPathInfo();
        if (path.equals("/browse")) {
            reply(response, Page.render(count));
        } else if (path.equals("/local")) {
            Report.build(count, response);
        } else {
            for (int i = 0; i < count; i++) {
                leak(path, request);
            }
            reply(response, "ok");
        }
    }

    private static void leak(String path, HttpServletRequest request) {
        switch (path) {
            case "/cache":
                Catalog.add();
                break;
            case "/sessions":
                request.getSession().setAttribute("cart", new Cart());
                break;
            case "/thread-locals":
                Audit.note();
                break;
            case "/loaders":
                Plugins.REGISTERED.add(new Templates());
                break;
            case "/listeners":
                Events.BUS.subscribe();
                break;
            case "/queue":
                Mailer.send();
                break;
            case "/finalizers":
                new Connection();
                break;
            default:
                throw new IllegalArgumentException(path);
        }
    }

    static void reply(HttpServletResponse response, String line) throws IOException {
        response.setContentLength(line.length() + 1);
        response.getWriter().println(line);
        response.flushBuffer();
    }
}
