<?php

// churn.php SECONDS: compiles functions without end, and frees each after one run. Their numbers are odd under `odd`.

declare(strict_types=1);

function run(int $number): void
{
    $source = 'return static function (): void { for ($sum = $n = 0; $n < 20000; $n++) { $sum += $n % 7; } };';
    // Only a closure is freed before the script ends, and a namespace gives it a name of its own.
    (eval(sprintf('namespace made_%07d; %s', $number, $source)))();
}

function odd(int $number): void
{
    run($number);
}

echo "started\n";
for ($end = microtime(true) + (float) $argv[1], $number = 0; microtime(true) < $end; $number++) {
    $number % 2 === 1 ? odd($number) : run($number);
}
