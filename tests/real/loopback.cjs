// Portkey has no flag for its address and would listen on every interface.
const net = require("net");
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (first, ...rest) {
  const port = typeof first === "object" ? first.port : first;
  return listen.call(this, Number(port), "127.0.0.1", ...rest.filter((item) => typeof item === "function"));
};
