// service.js PORT JOB: an HTTP server. `GET /MS` does the job for so long.
const { execFileSync } = require("child_process");
const http = require("http");

function makeThumb(ms) {
  execFileSync("sleep", [String(ms / 1000)], { env: { ...process.env, OTEL_SERVICE_NAME: "convert" } });
}

function renderPage(ms) {
  let hash = 0;
  for (const end = Date.now() + ms; Date.now() < end;) for (let i = 0; i < 200000; i++) hash = (hash * 31 + i) | 0;
  return hash;
}

const jobs = {
  sync: (ms, done) => done(makeThumb(ms)),
  hot: (ms, done) => done(renderPage(ms)),
  // A slow peer that is itself healthy: it holds no thread.
  timer: (ms, done) => setTimeout(done, ms),
};
const job = jobs[process.argv[3]];
http
  .createServer((request, response) => job(Number(request.url.slice(1)), () => response.end()))
  .listen(process.argv[2], "127.0.0.1");
