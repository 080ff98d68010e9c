package shop;

import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.lang.ref.Reference;
import java.util.ArrayList;
import java.util.List;

/** A request that gathers rows in a local variable, and never returns. */
final class Report {
    static final class Row extends Item {}

    private Report() {}

    static void build(int count, HttpServletResponse response) throws IOException {
        List<Row> rows = new ArrayList<>();
        while (rows.size() < count) {
            rows.add(new Row());
        }
        ShopServlet.reply(response, "ok");
        Item.hang();
        Reference.reachabilityFence(rows);
    }
}
