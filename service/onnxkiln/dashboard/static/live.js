// Keep #live equal to what the server would render now, for as long as it has `data-refresh`.
//
// The page is fetched whole, so nothing can be missed over a reload or a lost connection. And an
// event stream per tab would use up the six connections that a browser allows to one host.
"use strict";

{
  const HIDDEN_MS = 15000;
  const PATIENCE_MS = 10000;
  const live = document.getElementById("live");
  let timer;
  let latest = 0;

  const sameKind = (a, b) => a.nodeName === b.nodeName && a.id === b.id;

  // Change only what differs, so that focus, selection, ticks and open folds stay as they are.
  function patch(node, wanted) {
    if (node.nodeType !== Node.ELEMENT_NODE) {
      if (node.nodeValue !== wanted.nodeValue) node.nodeValue = wanted.nodeValue;
      return;
    }
    if (node.isEqualNode(wanted)) return;
    for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
      const value = wanted.getAttribute(name);
      if (name === "open" || value === node.getAttribute(name)) continue;
      if (value === null) node.removeAttribute(name);
      else node.setAttribute(name, value);
    }
    const ids = new Set([...wanted.children].map((child) => child.id));
    for (const child of [...node.children]) if (child.id && !ids.has(child.id)) child.remove();
    let current = node.firstChild;
    for (const child of [...wanted.childNodes]) {
      // Moving an element would take its focus, so drop what stands before it instead.
      const match = child.id && [...node.children].find((old) => old.id === child.id);
      while (match && current && current !== match) current = drop(current);
      if (current && sameKind(current, child)) {
        patch(current, child);
        current = current.nextSibling;
      } else {
        node.insertBefore(child, current);
      }
    }
    while (current) current = drop(current);
  }

  function drop(node) {
    const next = node.nextSibling;
    node.remove();
    return next;
  }

  function showLocalTimes(root) {
    for (const time of root.querySelectorAll("time[data-clock]")) {
      time.textContent = new Date(time.dateTime).toLocaleTimeString("en-GB");
    }
  }

  function show(html) {
    const page = new DOMParser().parseFromString(html, "text/html");
    const log = live.querySelector("[data-follow]");
    const following = log && log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    showLocalTimes(page);
    patch(live, page.getElementById("live"));
    if (following) log.scrollTop = log.scrollHeight;
    document.title = page.title;
  }

  async function refresh() {
    clearTimeout(timer);
    const turn = ++latest;
    let answered = false;
    try {
      const address = `${location.pathname}${location.search || "?"}&refresh`;
      const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
      const html = await response.text();
      if (turn !== latest) return;
      if (response.redirected && document.querySelector("form[data-draft]")) {
        live.replaceChildren(document.getElementById("signed-out").content.cloneNode(true));
      } else if (response.redirected || response.status === 404) {
        // Signed out, or deleted: the server's own page says which.
        return location.assign(location.pathname + location.search);
      } else if (response.ok) {
        show(html);
      }
      answered = response.ok;
    } catch {
      if (turn !== latest) return;
    }
    document.getElementById("offline").hidden = answered;
    schedule();
  }

  function schedule() {
    const wait = Number(live.dataset.refresh);
    if (wait) timer = setTimeout(refresh, document.hidden ? HIDDEN_MS : wait);
  }

  if (live) {
    const wake = () => live.dataset.refresh && !document.hidden && refresh();
    showLocalTimes(live);
    for (const log of live.querySelectorAll("[data-follow]")) log.scrollTop = log.scrollHeight;
    document.addEventListener("visibilitychange", wake);
    window.addEventListener("online", wake);
    window.addEventListener("addresschange", refresh);
    schedule();
  }
}
