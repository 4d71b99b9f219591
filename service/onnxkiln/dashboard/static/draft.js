// Keep the submit form in this tab's sessionStorage, until it has started a job.
//
// Files cannot be stored, and secrets must not be. The draft names them, to be given again.
"use strict";

{
  const KEY = "onnxkiln-draft";
  const SECRET = /:\/\/[^\s/]*@|[?&][\w-]*(token|secret|password|key|credential|signature)=|\bhf_\w{20}/i;
  const byId = (id) => document.getElementById(id);
  const form = byId("submit");

  function load() {
    try {
      return JSON.parse(sessionStorage.getItem(KEY));
    } catch {
      return null; // Storage is blocked.
    }
  }

  function store(draft) {
    try {
      sessionStorage.removeItem(KEY); // If this one does not fit, an older one must not come back.
      if (draft) sessionStorage.setItem(KEY, JSON.stringify(draft));
    } catch {
      // Storage is blocked or full.
    }
  }

  const stored = load();
  if (stored?.sent) {
    const redirected = performance.getEntriesByType("navigation")[0].redirectCount > 0;
    store(redirected && location.pathname.startsWith("/ui/jobs/") ? null : { ...stored, sent: false });
  }

  if (form) {
    const fields = () => [...form.elements].filter((field) => field.name);
    const query = new URLSearchParams(location.search);
    const asked = query.get("edit") ?? query.get("model"); // What the server filled the form from.
    const source = asked ?? stored?.source;
    let lacking = {}; // By the field's name: what to call it.

    function save(sent = false) {
      const draft = { source, sent, values: {}, lacking: { ...lacking }, upload: byId("kept")?.textContent };
      for (const field of fields()) {
        const { name, value } = field;
        if (field.type === "file") {
          if (value) draft.lacking[name] = `the samples (${[...field.files].map((file) => file.name).join(", ")})`;
        } else if (value && (name === "callback_url" || SECRET.test(value))) {
          draft.lacking[name] = `“${field.labels[0].textContent}”`; // Any part of a callback may be its secret.
        } else if (field.type === "checkbox" ? field.checked : field.type !== "submit") {
          draft.values[name] = value;
        }
      }
      store(draft);
      form.dataset.draft = "";
    }

    function restoreUpload({ values, upload }) {
      byId("kept")?.remove();
      if (!values.upload) return;
      const label = Object.assign(document.createElement("label"), { id: "kept" });
      const box = { type: "checkbox", name: "upload", value: values.upload };
      label.append(Object.assign(document.createElement("input"), box), upload);
      byId("files").parentElement.append(label);
    }

    function restore(draft) {
      restoreUpload(draft);
      for (const field of fields().filter(({ type }) => type !== "file" && type !== "submit")) {
        const property = field.type === "checkbox" ? "checked" : "value";
        const wanted = property === "checked" ? field.name in draft.values : (draft.values[field.name] ?? "");
        if (field[property] !== wanted) field.closest("details")?.setAttribute("open", "");
        field[property] = wanted;
      }
      lacking = draft.lacking;
      byId("restored").hidden = false;
    }

    function showLacking() {
      const names = Object.values(lacking).join(" and ");
      byId("not-kept").textContent = names && `It cannot keep files or secrets, so give ${names} again.`;
      if (names) byId("restored").hidden = false;
    }

    if ("returned" in form.dataset) {
      if (stored?.lacking.files && !byId("kept")) lacking = { files: stored.lacking.files };
      save();
    } else if (stored && source === stored.source) {
      restore(stored);
    }
    showLacking();
    if (asked || !byId("restored").hidden) form.dataset.draft = "";

    form.addEventListener("input", ({ target }) => {
      delete lacking[target.name];
      showLacking();
      save();
    });
    form.addEventListener("submit", () => save(true));
    byId("discard").addEventListener("click", () => {
      store(null);
      location.assign("/");
    });
  }
}
