// The models: each with its state in the header, and those that generate as the chat's choices.

function drawModels(models) {
  redraw(byId("model"), models.map((model) => {
    const name = element("span", model.ready ? "" : "error", model.name);
    name.title = model.ready ? "Ready" : "Not ready";
    return name;
  }));
  const menu = byId("asked"), picked = menu.value, names = models.filter((model) => model.generates).map((model) => model.name);
  // A model that has gone stays picked, so that no other carries its conversation on.
  if (conversation.length && !names.includes(picked)) names.push(picked);
  redraw(menu, names.map((name) => new Option(name, name)));
  if (names.includes(picked)) menu.value = picked;
  menu.parentElement.hidden = models.length < 2;
}
