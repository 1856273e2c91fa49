import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicIntegerArray;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringDeserializer;

/** Drains a backlog with Parallel Consumer. It checks and times as tally.go does. */
public class Peer {
  static final int MESSAGES = Integer.getInteger("peer.messages");
  static final int DELAY = Integer.getInteger("peer.delay");
  static final int SLOW = Integer.getInteger("peer.slow");

  final AtomicIntegerArray turns = new AtomicIntegerArray(Integer.getInteger("peer.keys"));
  final AtomicBoolean started = new AtomicBoolean();
  final AtomicInteger count = new AtomicInteger();
  final CountDownLatch done = new CountDownLatch(1);
  volatile long nanos, cpuNanos;

  public static void main(String[] args) throws Exception {
    String group = System.getProperty("peer.group");
    if (Boolean.getBoolean("peer.warm")) {
      new Peer().drain(group + "-warm").close();
      System.gc();
    }
    Peer peer = new Peer();
    peer.drain(group);
    System.out.printf(Locale.ROOT, "{\"rate\":%f,\"cpu_us\":%f,\"peak_mb\":%f}%n",
        MESSAGES * 1e9 / peer.nanos, peer.cpuNanos / 1e3 / MESSAGES, peakMegabytes());
    Runtime.getRuntime().halt(0);
  }

  ParallelStreamProcessor<String, byte[]> drain(String group) throws InterruptedException {
    Map<String, Object> config = Map.of(
        "bootstrap.servers", System.getProperty("peer.servers"), "group.id", group,
        "enable.auto.commit", false, "auto.offset.reset", "earliest", "max.poll.records", 5000);
    var processor = ParallelStreamProcessor.createEosStreamProcessor(
        ParallelConsumerOptions.<String, byte[]>builder()
            .consumer(new KafkaConsumer<>(config, new StringDeserializer(), new ByteArrayDeserializer()))
            .ordering(ParallelConsumerOptions.ProcessingOrder.KEY)
            .maxConcurrency(Integer.getInteger("peer.threads"))
            .messageBufferSize(50_000)
            .build());
    processor.subscribe(List.of(System.getProperty("peer.topic")));
    processor.poll(context -> handle(ByteBuffer.wrap(context.value())));
    done.await();
    return processor;
  }

  void handle(ByteBuffer body) {
    int key = body.getInt(), seq = body.getInt(), index = body.getInt();
    if (!started.get() && started.compareAndSet(false, true)) {
      cpuNanos = cpuNanos();
      nanos = System.nanoTime();
    }
    if (turns.getAndSet(key, 2 * seq - 1) != 2 * seq - 2) {
      fail("out of order: message " + seq + " of key-" + key);
    }
    try {
      Thread.sleep(SLOW > 0 && (index * (int) 2654435761L >>> 8) % 100 == 0 ? SLOW : DELAY);
    } catch (InterruptedException e) {
      fail("interrupted");
    }
    turns.set(key, 2 * seq);
    if (count.incrementAndGet() == MESSAGES) {
      nanos = System.nanoTime() - nanos;
      cpuNanos = cpuNanos() - cpuNanos;
      done.countDown();
    }
  }

  static void fail(String why) {
    System.err.println(why);
    Runtime.getRuntime().halt(1);
  }

  static long cpuNanos() {
    return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
  }

  static double peakMegabytes() throws Exception {
    Path status = Path.of("/proc/self/status");
    if (!Files.exists(status)) {
      return 0;
    }
    return Files.readAllLines(status).stream().filter(line -> line.startsWith("VmHWM:"))
        .mapToDouble(line -> Double.parseDouble(line.replaceAll("\\D", "")) / 1024).sum();
  }
}
