"""What a phone's screen leaves out of a page's tables."""

WIDTH = 390

_UNREADABLE = """(cells, width) => cells.filter(cell => cell.textContent.trim()).filter(cell => {
    const box = cell.getBoundingClientRect();
    const shown = cell.checkVisibility() && box.left >= 0 && box.right <= width;
    const labelled = !cell.matches(".stacked .num:not([data-label], .verdict)");
    return !shown || !labelled || cell.scrollWidth > cell.clientWidth + 1;
}).map(cell => `${cell.closest("[id]").id}: ${cell.textContent.trim()}`)"""


def unreadable_cells(page, within="main"):
    """Cells that are hidden, off the screen or cut off, and stacked numbers without a label."""
    page.set_viewport_size({"width": WIDTH, "height": 800})
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    cells = page.locator(within).locator("tbody td")
    assert cells.count()
    return cells.evaluate_all(_UNREADABLE, WIDTH)
