// Appended to a dumped page by test_dump.py. Acts as a user would, and leaves what it saw in the element #seen.
{
  const map = $("map");
  const seen = {};
  const pixels = () => map.toDataURL();
  const column = (index) => [...$("steps").tBodies[0].rows].map((row) => row.cells[index].textContent);

  function pointer(type, step, offset) {
    const [scale, frame] = [scales(map, state.view), map.getBoundingClientRect()];
    const place = { clientX: frame.left + scale.x(step), clientY: frame.top + scale.y(offset) };
    map.dispatchEvent(new PointerEvent(type, { ...place, bubbles: true }));
  }

  function type(text) {
    $("search").value = text;
    $("search").dispatchEvent(new Event("input"));
  }

  const largest = boxes.reduce((a, b) => (b.size > a.size ? b : a));
  const whole = pixels();
  seen.title = $("title").textContent;
  seen.names = column(1);
  seen.background = getComputedStyle(document.body).backgroundColor;
  seen.shows_tradeoff = !$("tradeoff-section").hidden;

  type(steps.at(-1).name.toUpperCase());
  seen.found = column(1);
  seen.search_redraws = pixels() !== whole;
  type("");

  pointer("pointerdown", steps.length * 0.3, 0);
  pointer("pointermove", steps.length * 0.7, 0);
  pointer("pointerup", steps.length * 0.7, 0);
  seen.dragged = $("range").textContent;
  seen.zoom_redraws = pixels() !== whole;
  $("reset").click();
  seen.reset_restores = pixels() === whole;

  [...$("steps").tHead.querySelectorAll("button")].find((button) => button.textContent === "Step").click();
  seen.sorted = column(0);

  showSteps(largest.from, largest.to);
  pointer("pointermove", (largest.from + largest.to) / 2, largest.offset + largest.size / 2);
  seen.hovered = largest.name;
  seen.tooltip = $("tooltip").hidden ? null : $("tooltip").textContent;

  add(document.body, "pre", JSON.stringify(seen)).id = "seen";
}
