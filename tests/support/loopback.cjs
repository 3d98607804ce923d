// Preloaded into Node servers, which would otherwise listen on every interface.
// This hooks the step after listen(): given a host, listen() binds later, and the mocks read their port at once.
const net = require("node:net");

const bind = net.Server.prototype._listen2;
if (typeof bind !== "function") throw new Error("cannot keep the mocks on loopback with this Node version");

net.Server.prototype._listen2 = function (address, port, addressType, ...rest) {
  return address ? bind.call(this, address, port, addressType, ...rest) : bind.call(this, "127.0.0.1", port, 4, ...rest);
};
