<?php

// split.php MODE SECONDS: spends 70% of its CPU time under `heavy` and 30% under `light`, and then sleeps for 0.3 s.

declare(strict_types=1);

namespace Shop;

function spin(int $turns): int
{
    $sum = 0;
    for ($turn = 0; $turn < $turns; $turn++) {
        $sum = ($sum * 31 + $turn) % 1000003; // in spin
    }
    return $sum;
}

final class Order
{
    public function heavy(int $turns): int
    {
        return spin(7 * $turns); // in heavy
    }

    public static function light(int $turns): int
    {
        return spin(3 * $turns);
    }
}

function cpuSeconds(): float
{
    $usage = getrusage();
    return $usage['ru_utime.tv_sec'] + $usage['ru_utime.tv_usec'] / 1e6;
}

function work(float $seconds): void
{
    for ($end = cpuSeconds() + $seconds; cpuSeconds() < $end;) {
        $turns = random_int(100_000, 200_000);
        (new Order())->heavy($turns); // in work
        Order::light($turns);
    }
}

/** @return \Generator<int> */
function produce(float $seconds): \Generator
{
    work($seconds);
    yield 1;
}

function descend(int $depth, float $seconds): void
{
    $depth > 0 ? descend($depth - 1, $seconds) : work($seconds);
}

function rest(int $microseconds): void
{
    usleep($microseconds);
}

function main(string $mode, float $seconds): void
{
    // An agent on a busy host takes a moment to notice a new process.
    PHP_SAPI === 'cli' && usleep(300_000);
    match ($mode) {
        'plain' => work($seconds),
        'callback' => array_map(fn (float $length) => work($length), [$seconds]),
        'generator' => iterator_to_array(produce($seconds)),
        'fiber' => (new \Fiber(work(...)))->start($seconds),
        'asleep' => [print("asleep\n"), rest(60_000_000)],
        default => descend((int) $mode, $seconds),
    };
    PHP_SAPI === 'cli' && rest(300_000);
}

main($_GET['mode'] ?? $argv[1], (float) ($_GET['seconds'] ?? $argv[2]));
