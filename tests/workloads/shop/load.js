// load.js PORT/PATH,CLIENTS,PAUSE_MS...: each client asks, pauses, and asks again, for ten minutes at most.
const net = require("net");

function ask(port, path, pause) {
  const socket = net.connect(port, "127.0.0.1", () => socket.write(`GET /${path} HTTP/1.0\r\n\r\n`));
  // A server that is still starting refuses, and is asked again a little later.
  socket.on("error", () => {});
  socket.on("close", (failed) => setTimeout(ask, failed ? 500 : pause, port, path, pause));
  socket.resume();
}

for (const load of process.argv.slice(2)) {
  const [target, clients, pause] = load.split(",");
  const [port, path] = target.split("/");
  // Clients in lockstep would all be between two requests at the same moment.
  for (let i = 0; i < Number(clients); i++) setTimeout(ask, 37 * i, Number(port), path, Number(pause));
}
setTimeout(() => process.exit(), 600_000);
