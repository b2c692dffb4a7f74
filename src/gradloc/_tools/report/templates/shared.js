// What the page's scripts share: elements, packed data and the address.
"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// A response whose body is the pack of this name, unzipped.
function unpack(name) {
  const text = atob(byId(`pack-${name}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

// All that the reader has chosen is in the address, so a link, a reload and Back all show the same.
const address = {
  read: () => Object.fromEntries(new URLSearchParams(location.hash.slice(1))),

  with(changes) {
    const kept = Object.entries({ ...address.read(), ...changes }).filter(([, value]) => (value ?? "") !== "");
    return `#${new URLSearchParams(kept)}`;
  },

  // A spike is named by its step. The other parts are left out where they are 0.
  ofSpike({ address: { step, epoch, mini, repeat } }) {
    return { step, epoch: epoch || null, mini: mini || null, repeat: repeat || null, item: null };
  },
};
