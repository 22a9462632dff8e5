// What both pages share. Text only ever reaches the page as a text node, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const percent = (share) => `${Math.round(100 * share)}%`;

// Sends JSON or a form, and throws an Error whose message is a sentence for the person.
export async function request(address, body) {
  const isJson = body && !(body instanceof FormData);
  const options = body && {
    method: "POST",
    body: isJson ? JSON.stringify(body) : body,
    headers: isJson ? { "content-type": "application/json" } : {},
  };
  const response = await fetch(address, options).catch(() => {
    throw new Error("The server does not answer. Start the command again, and then try once more.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The server failed, with status ${response.status}.`);
}

export const requestJson = async (address, body) => (await request(address, body)).json();

export function showProblem(message) {
  Object.assign(byId("problem"), { textContent: message, hidden: !message });
}
