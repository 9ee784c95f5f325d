import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** Hoard garbage|buffers: takes 2 MiB a second, as garbage in its heap or as direct buffers that it keeps. */
public class Hoard {
    static final List<ByteBuffer> KEPT = new ArrayList<>();
    static Object sink;

    static void makeGarbage() {
        for (int i = 0; i < 128; i++) sink = new byte[1024 - 16];
    }

    static void keepBuffer() {
        KEPT.add(ByteBuffer.allocateDirect(128 << 10));
    }

    public static void main(String[] arguments) throws InterruptedException {
        while (true) {
            if (arguments[0].equals("garbage")) makeGarbage();
            else keepBuffer();
            Thread.sleep(62);
        }
    }
}
