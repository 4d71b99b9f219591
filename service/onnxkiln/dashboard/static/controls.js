// What forms and buttons do beyond HTML: confirm, send once, copy, and shortcuts.
"use strict";

function afterPause(work, milliseconds) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(work, milliseconds);
  };
}

{
  const byId = (id) => document.getElementById(id);

  async function send(form) {
    // A new page would empty the submit form's file fields.
    if (byId("submit")) {
      const body = new URLSearchParams(new FormData(form));
      const response = await fetch(form.action, { method: "POST", body }).catch(() => null);
      if (response?.ok) return window.dispatchEvent(new Event("addresschange"));
    }
    form.hidden = true;
    document.body.append(form);
    form.submit();
  }

  document.addEventListener("submit", (event) => {
    if (!event.target.dataset.confirm) return;
    event.preventDefault();
    // A refresh may remove the form while the dialog is open.
    const form = event.target.cloneNode(true);
    const dialog = byId("confirm");
    byId("question").textContent = form.dataset.confirm;
    byId("proceed").textContent = form.dataset.proceed;
    dialog.returnValue = "";
    dialog.onclose = () => dialog.returnValue && send(form);
    dialog.showModal();
  });

  // The service starts one job for a request and its `once`, however often they are sent.
  const newToken = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
  let once = newToken();
  document.addEventListener("formdata", ({ target, formData }) => {
    if (target.method === "post" && !formData.has("once")) formData.set("once", once);
  });
  window.addEventListener("pageshow", ({ persisted }) => {
    if (!persisted) return;
    once = newToken();
    for (const field of document.getElementsByName("once")) field.value = once;
  });

  document.addEventListener("click", async (event) => {
    const button = event.target.closest("[data-copy]");
    if (!button) return;
    const source = byId(button.dataset.copy);
    try {
      await navigator.clipboard.writeText(`${source.textContent}\n`);
    } catch {
      // Over plain HTTP, there is no clipboard API.
      getSelection().selectAllChildren(source);
      document.execCommand("copy");
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });

  // Two ticks at most: a third replaces the oldest.
  let ticked = [];
  document.addEventListener("change", ({ target }) => {
    if (target.getAttribute("form") !== "compare") return;
    ticked = [...ticked.filter((box) => box !== target), target].filter((box) => box.checked);
    if (ticked.length > 2) ticked.shift().checked = false;
  });

  document.addEventListener("keydown", (event) => {
    const typing = event.target.closest("input:not([type=checkbox]), select, textarea, dialog");
    if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
    const step = { j: 1, k: -1 }[event.key];
    const rows = [...document.querySelectorAll("[data-row]")];
    const target = step
      ? rows[rows.findIndex((row) => row.closest("tr").contains(event.target)) + step]
      : [...document.querySelectorAll("[data-key]")].find((one) => one.dataset.key === event.key);
    if (target) {
      event.preventDefault();
      target.focus();
    }
  });
}
