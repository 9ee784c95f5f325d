// Service PORT JOB: an HTTP server with an acceptor, a pool of workers and timers. `GET /MS` does the job for so long.
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.GarbageCollectorMXBean;
import java.lang.management.ManagementFactory;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.Map;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.ReentrantLock;

public class Service {
  interface Job {
    void run(int ms) throws Exception;
  }

  static final int WORKERS = 8;
  static final ReentrantLock stock = new ReentrantLock(true);
  static final Semaphore permits = new Semaphore(2, true);
  static final BlockingQueue<Object> connections = new ArrayBlockingQueue<>(2, true);
  static final Object[] cache = new Object[400_000];
  static int cached;

  static void updateStock(int ms) throws Exception {
    stock.lock();
    Thread.sleep(ms);
    stock.unlock();
  }

  static synchronized void auditLog(int ms) throws Exception {
    Thread.sleep(ms);
  }

  static void chargeCard(int ms) throws Exception {
    permits.acquire();
    fetchRates(ms);
    permits.release();
  }

  static Object borrowConnection() throws Exception {
    return connections.take();
  }

  static void loadOrder(int ms) throws Exception {
    Object connection = borrowConnection();
    fetchRates(ms);
    connections.put(connection);
  }

  static void fetchRates(int ms) throws Exception {
    try (Socket peer = new Socket("127.0.0.1", 8000)) {
      peer.setSoTimeout(3_600_000);
      peer.getOutputStream().write(("GET /" + ms + " HTTP/1.0\r\n\r\n").getBytes());
      peer.getInputStream().readAllBytes();
    }
  }

  static void fillCache(int ms) {
    for (int i = 1000; i < ms * 2000; i++) cache[cached++ % cache.length] = new long[4];
  }

  static void serve(Socket socket, Job job) {
    try (Socket client = socket) {
      String request = new BufferedReader(new InputStreamReader(client.getInputStream())).readLine();
      if (request == null) return;
      job.run(Integer.parseInt(request.split("[/ ]")[2]));
      client.getOutputStream().write("HTTP/1.0 200 OK\r\n\r\n".getBytes());
    } catch (Exception failure) {
      failure.printStackTrace();
    }
  }

  /** A pool that no rule can know by name. */
  static Executor ownPool() {
    BlockingQueue<Runnable> jobs = new LinkedBlockingQueue<>();
    Runnable work =
        () -> {
          try {
            for (; ; ) jobs.take().run();
          } catch (InterruptedException stopped) {
            Thread.currentThread().interrupt();
          }
        };
    for (int i = 0; i < WORKERS; i++) new Thread(work).start();
    return jobs::add;
  }

  static void printCollectorTime() {
    long ms = 0;
    for (GarbageCollectorMXBean collector : ManagementFactory.getGarbageCollectorMXBeans()) ms += collector.getCollectionTime();
    System.out.println(ms / 1000.0);
  }

  public static void main(String[] arguments) throws Exception {
    Map<String, Job> jobs =
        Map.of(
            "lock", Service::updateStock,
            "monitor", Service::auditLog,
            "semaphore", Service::chargeCard,
            "pool", Service::loadOrder,
            "peer", Service::fetchRates,
            "gc", Service::fillCache);
    Job job = jobs.get(arguments[1]);
    while (connections.offer(new Object())) {}
    Executors.newScheduledThreadPool(1).scheduleAtFixedRate(Service::printCollectorTime, 0, 500, TimeUnit.MILLISECONDS);
    Executor pool = arguments[1].equals("pool") ? ownPool() : Executors.newFixedThreadPool(WORKERS);
    try (ServerSocket listener = new ServerSocket(Integer.parseInt(arguments[0]))) {
      for (; ; ) {
        Socket client = listener.accept();
        pool.execute(() -> serve(client, job));
      }
    }
  }
}
