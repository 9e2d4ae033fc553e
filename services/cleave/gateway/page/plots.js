// The plots of the gateway's last minutes.

function drawPlots({ samples, time, interval }) {
  // Whole minutes, as many as there are samples for.
  const span = 60 * Math.min(5, Math.max(1, Math.ceil((time - (samples[0]?.time ?? time)) / 60)));
  const plot = (id, format, read) => {
    const points = samples.map((sample) => ({ age: time - sample.time, values: read(sample) }));
    drawPlot(byId(id), points.filter((point) => point.values && point.age <= span), span, 3 * interval, format);
  };
  plot("ttft", duration, (sample) => sample.ttft);
  plot("itl", duration, (sample) => sample.itl);
  plot("rate", rounded, (sample) => [sample.tokens_per_second]);
}

// Points more than `pause` seconds apart are not joined.
function drawPlot(card, points, span, pause, format) {
  const svg = card.querySelector("svg"), left = 50, top = 6, right = svg.clientWidth, bottom = svg.clientHeight - 20;
  const most = Math.max(0, ...points.flatMap((point) => point.values)) || 1;
  const ceiling = [1, 2, 3, 4, 6, 8, 10].map((step) => step * 10 ** Math.floor(Math.log10(most))).find((y) => y >= most);
  const x = (age) => right - (age / span) * (right - left), y = (value) => bottom - (value / ceiling) * (bottom - top);
  const shapes = [0, ceiling / 2, ceiling].flatMap((value) => [
    shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  shapes.push(
    shape("text", { x: left, y: bottom + 15 }, `${span / 60} min ago`),
    shape("text", { x: right, y: bottom + 15, "text-anchor": "end" }, "now"));
  for (const [index, name] of [[1, "high"], [0, "median"]]) {
    const some = points.filter((point) => index in point.values);
    const at = (point) => `${x(point.age)},${y(point.values[index])}`;
    const line = some.map((point, n) => (n && some[n - 1].age - point.age <= pause ? "L" : "M") + at(point));
    shapes.push(
      shape("path", { class: name, d: line.join("") }),
      shape("path", { class: `${name} dots`, d: some.map((point) => `M${at(point)}h0`).join("") }));
  }
  svg.replaceChildren(...shapes);
  card.querySelector("output").textContent = points.length ? format(points.at(-1).values[0]) : "–";
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}
