// Search, filter and page the list of jobs in place, so that the form above it stays.
"use strict";

{
  const filters = document.getElementById("filters");

  function addressOf(fields) {
    const ofTheForm = [...new URLSearchParams(location.search)].filter(([name]) => ["edit", "model"].includes(name));
    const query = new URLSearchParams([...ofTheForm, ...fields].filter(([, value]) => value));
    return query.size ? `/?${query}` : "/";
  }

  function followAddress() {
    const query = new URLSearchParams(location.search);
    for (const name of ["q", "show"]) filters.elements[name].value = query.get(name) ?? "";
    window.dispatchEvent(new Event("addresschange"));
  }

  const apply = afterPause(() => {
    history.replaceState(null, "", addressOf(new FormData(filters)));
    window.dispatchEvent(new Event("addresschange"));
  }, 150);
  filters.addEventListener("input", apply);
  filters.addEventListener("submit", (event) => {
    event.preventDefault();
    apply();
  });

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-list]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    history.pushState(null, "", addressOf(new URLSearchParams(link.search)));
    followAddress();
    filters.scrollIntoView({ block: "nearest" });
  });
  window.addEventListener("popstate", followAddress);
}
