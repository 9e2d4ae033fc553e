// Makes elements and words. Text only ever enters the page as a text node.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

// A coloured piece of a bar; `share` and `offset` are fractions of its width.
function piece(className, share, offset = 0) {
  const node = element("i", className);
  node.style.width = `${100 * share}%`;
  node.style.left = `${100 * offset}%`;
  return node;
}

const rounded = (value) => Number(value.toPrecision(3)).toLocaleString("en");
const duration = (seconds) => (seconds < 1 ? `${rounded(seconds * 1000)} ms` : `${rounded(seconds)} s`);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Redraws only what has changed, so that text stays selected and buttons keep their focus.
function redraw(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.children[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.children.length > nodes.length) parent.lastElementChild.remove();
}
