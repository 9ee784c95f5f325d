<?php

// For PHP-FPM. `GET /MS` holds a lock on a file for so long.

declare(strict_types=1);

function writeAuditLog(int $milliseconds): void
{
    usleep(1000 * $milliseconds);
}

function reserveStock(int $milliseconds): void
{
    $file = fopen("stock-{$_SERVER['SERVER_PORT']}.lock", 'c');
    flock($file, LOCK_EX);
    writeAuditLog($milliseconds);
    fclose($file);
}

reserveStock((int) substr($_SERVER['REQUEST_URI'], 1));
