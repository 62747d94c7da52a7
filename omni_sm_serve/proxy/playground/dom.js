// Elements are only ever made here, and children are nodes or text, so no text can become markup.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function show(id, text) {
  Object.assign(document.getElementById(id), { textContent: text, hidden: !text });
}
