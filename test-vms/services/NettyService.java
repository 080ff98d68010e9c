import io.netty.bootstrap.ServerBootstrap;
import io.netty.buffer.ByteBuf;
import io.netty.buffer.PooledByteBufAllocator;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInitializer;
import io.netty.channel.SimpleChannelInboundHandler;
import io.netty.channel.nio.NioEventLoopGroup;
import io.netty.channel.socket.nio.NioServerSocketChannel;
import io.netty.handler.codec.LineBasedFrameDecoder;
import io.netty.handler.codec.string.StringDecoder;
import io.netty.handler.codec.string.StringEncoder;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;

/** A Netty server that echoes lines. It can leak messages on the heap, and pooled direct buffers off it. */
public final class NettyService extends Service {
    static final class Message {
        final byte[] payload = ByteBuffer.allocate(PAYLOAD).putLong(System.nanoTime()).array();
    }

    static final Queue<Message> HISTORY = new ConcurrentLinkedQueue<>();
    static final Queue<ByteBuf> UNRELEASED = new ConcurrentLinkedQueue<>();

    private static final class Echo extends SimpleChannelInboundHandler<String> {
        @Override
        protected void channelRead0(ChannelHandlerContext context, String line) {
            String[] words = line.split(" ");
            for (int i = words[0].equals("echo") ? 0 : Integer.parseInt(words[1]); i > 0; i--) {
                if (words[0].equals("messages")) {
                    HISTORY.add(new Message());
                } else if (words[0].equals("buffers")) {
                    UNRELEASED.add(context.alloc().directBuffer(PAYLOAD).writeZero(PAYLOAD));
                } else if (words[0].equals("dropped")) {
                    context.alloc().directBuffer(PAYLOAD).writeZero(PAYLOAD);
                } else {
                    throw new IllegalArgumentException(line);
                }
            }
            context.writeAndFlush(line + "\n");
        }

        @Override
        public void exceptionCaught(ChannelHandlerContext context, Throwable cause) {
            cause.printStackTrace();
            context.close();
        }
    }

    private final int port;

    private NettyService(int port) {
        this.port = port;
    }

    public static void main(String[] args) {
        // Chunks of 1 MiB: Netty pools nothing where its usual 16 MiB would be a large share of the heap's limit.
        System.setProperty("io.netty.allocator.maxOrder", "7");
        orExit(() -> {
            ServerBootstrap bootstrap = new ServerBootstrap().group(new NioEventLoopGroup(2));
            bootstrap.channel(NioServerSocketChannel.class).childHandler(new ChannelInitializer<Channel>() {
                @Override
                protected void initChannel(Channel channel) {
                    channel.pipeline().addLast(new LineBasedFrameDecoder(1 << 16), new StringDecoder());
                    channel.pipeline().addLast(new StringEncoder(), new Echo());
                }
            });
            Channel listener = bootstrap.bind(InetAddress.getLoopbackAddress(), 0).sync().channel();
            int port = ((InetSocketAddress) listener.localAddress()).getPort();
            new NettyService(port).serve(port);
        });
    }

    /** The bytes that the pool has set aside for the unreleased buffers, and those of all its chunks. */
    @Override
    String books() {
        long taken = UNRELEASED.stream().mapToLong(it -> it.writerIndex() + it.maxFastWritableBytes()).sum();
        return taken + " " + PooledByteBufAllocator.DEFAULT.metric().usedDirectMemory();
    }

    @Override
    Client connect() throws IOException {
        Socket socket = new Socket(InetAddress.getLoopbackAddress(), port);
        BufferedReader input =
                new BufferedReader(new InputStreamReader(socket.getInputStream(), StandardCharsets.US_ASCII));
        return new Client() {
            private void exchange(String line) throws IOException {
                socket.getOutputStream().write((line + "\n").getBytes(StandardCharsets.US_ASCII));
                if (!line.equals(input.readLine())) {
                    throw new IOException("the echo is wrong");
                }
            }

            @Override
            public void request(long number) throws IOException {
                exchange("echo" + (" " + number).repeat(500));
            }

            @Override
            public void plant(String leak, int count) throws IOException {
                exchange(leak + " " + count);
            }

            @Override
            public void close() throws IOException {
                socket.close();
            }
        };
    }
}
