// accounts.js PORT: one route in Express. `GET /MS` asks a slow command for so long, and waits for it.
const { spawnSync } = require("child_process");
const express = require("express");

function checkPassword(ms) {
  return spawnSync("sleep", [String(ms / 1000)], { env: { ...process.env, OTEL_SERVICE_NAME: "directory" } }).status;
}

express()
  .get("/:ms", (request, response) => response.json(checkPassword(Number(request.params.ms))))
  .listen(process.argv[2], "127.0.0.1");
