// What forms and buttons do beyond HTML: confirm, copy, search, the curl line, and shortcuts.
"use strict";

{
  const PART_BYTES = 200; // At least what a multipart form adds to each of its fields.
  const byId = (id) => document.getElementById(id);

  function afterPause(work) {
    let timer;
    return () => {
      clearTimeout(timer);
      timer = setTimeout(work, 150);
    };
  }

  // A double click must not start two jobs.
  let sentAt = -Infinity;
  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (form.dataset.confirm) {
      event.preventDefault();
      const dialog = byId("confirm");
      byId("question").textContent = form.dataset.confirm;
      byId("proceed").textContent = form.dataset.proceed;
      dialog.returnValue = "";
      dialog.onclose = () => dialog.returnValue && form.submit();
      dialog.showModal();
    } else if (form.method === "post") {
      if (event.timeStamp - sentAt < 3000) event.preventDefault();
      else sentAt = event.timeStamp;
    }
  });
  window.addEventListener("pageshow", () => (sentAt = -Infinity));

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

  const filters = byId("filters");
  if (filters) {
    const apply = afterPause(() => {
      const query = new URLSearchParams([...new FormData(filters)].filter(([, value]) => value));
      history.replaceState(null, "", query.size ? `/?${query}` : "/");
      window.dispatchEvent(new Event("addresschange"));
    });
    filters.addEventListener("input", apply);
    filters.addEventListener("submit", (event) => {
      event.preventDefault();
      apply();
    });
  }

  const submit = byId("submit");
  if (submit) {
    const picker = byId("files");
    // The service stops reading a form that is too large, and so could not give it back.
    const limitSize = (field, values, setting) => {
      const limit = Number(field.dataset.maxBytes);
      const sizeOf = (value) => new Blob([value.name ?? "", value]).size + PART_BYTES;
      const total = values.reduce((sum, value) => sum + sizeOf(value), 0);
      const words = `These are over the limit of ${limit.toLocaleString("en")} bytes (${setting}).`;
      field.setCustomValidity(total > limit ? words : "");
    };
    const checkSize = () => {
      const texts = byId("samples");
      limitSize(texts, [texts.value.replaceAll("\n", "\r\n")], "ONNXKILN_MAX_REQUEST_BYTES");
      limitSize(picker, [...new FormData(submit).values()], "ONNXKILN_MAX_SAMPLES_BYTES");
    };
    submit.addEventListener("invalid", ({ target }) => target.closest("#options")?.setAttribute("open", ""), true);
    let latest = 0;
    const showCommand = afterPause(async () => {
      const turn = ++latest;
      const body = new URLSearchParams(new FormData(submit));
      body.set("files", [...picker.files].map((file) => file.name).join("/"));
      try {
        const { command } = await (await fetch("/ui/command", { method: "POST", body })).json();
        if (command && turn === latest) byId("command").textContent = command;
      } catch {
        // The list below says so when the service is away.
      }
    });
    submit.addEventListener("input", ({ target }) => {
      target.removeAttribute("aria-invalid");
      byId(`${target.name}-mistake`)?.remove();
      checkSize();
      showCommand();
    });
    submit.querySelector("[aria-invalid]")?.focus();
  }
}
