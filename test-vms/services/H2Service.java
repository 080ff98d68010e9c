import java.nio.ByteBuffer;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import org.h2.tools.Server;

/** H2's TCP server with a database in memory. Its leak is a table from which nothing is deleted. */
public final class H2Service extends Service {
    private static final String DATABASE = "mem:shop";

    private final int port;
    private long events;

    private H2Service(int port) {
        this.port = port;
    }

    public static void main(String[] args) {
        System.setProperty("h2.bindAddress", "127.0.0.1");
        orExit(() -> {
            createTables();
            int port = Server.createTcpServer("-tcpPort", "0").start().getPort();
            new H2Service(port).serve(port);
        });
    }

    private static void createTables() throws SQLException {
        try (Connection owner = DriverManager.getConnection("jdbc:h2:" + DATABASE + ";DB_CLOSE_DELAY=-1");
                Statement statement = owner.createStatement()) {
            statement.execute("create table stock (id int primary key, name varchar, sold bigint)");
            statement.execute("create table events (id bigint primary key, payload varbinary)");
        }
    }

    @Override
    Client connect() throws SQLException {
        Connection connection = DriverManager.getConnection("jdbc:h2:tcp://127.0.0.1:" + port + "/" + DATABASE);
        return new Client() {
            @Override
            public void request(long number) throws SQLException {
                try (Statement statement = connection.createStatement()) {
                    statement.execute("merge into stock values (" + number % 200 + ", 'tea', " + number + ")");
                    try (ResultSet rows = statement.executeQuery("select name, sold from stock order by sold desc")) {
                        if (!rows.next() || !rows.getString(1).equals("tea")) {
                            throw new SQLException("the stock is wrong");
                        }
                    }
                }
            }

            @Override
            public void plant(String leak, int count) throws SQLException {
                if (!leak.equals("rows")) {
                    throw new IllegalArgumentException(leak);
                }
                try (PreparedStatement insert = connection.prepareStatement("insert into events values (?, ?)")) {
                    for (int i = 0; i < count; i++) {
                        insert.setLong(1, ++events);
                        insert.setBytes(2, ByteBuffer.allocate(PAYLOAD).putLong(events).array());
                        insert.execute();
                    }
                }
            }

            @Override
            public void close() throws SQLException {
                connection.close();
            }
        };
    }
}
