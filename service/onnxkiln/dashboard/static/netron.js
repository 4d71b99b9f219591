// Netron's host starts with an update check, a consent prompt and telemetry. Ours skips all three.
"use strict";

{
  const preload = window.exports.preload;
  window.exports.preload = (start) =>
    preload((value, error) => {
      if (!error) {
        const host = window.exports.browser.Host.prototype;
        host.view = async function (view) {
          this._view = view;
        };
        host.openURL = (url) => window.open(url, "_blank", "noopener");
      }
      start(value, error);
    });
}
