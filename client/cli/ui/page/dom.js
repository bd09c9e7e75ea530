// Builds elements and fetches answers. A string only ever becomes a text node or an attribute.

function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith('on'))
      made[name] = value;
    else if (name === 'style')
      Object.entries(value).forEach((rule) => made.style.setProperty(...rule));
    else if (value !== false)
      made.setAttribute(name, value);
  }
  made.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return made;
}

// Leaves alone what has not changed, so that a selection or the focus outlasts a refresh.
function update(parent, ...children) {
  const patch = (old, fresh) => {
    if (old.isEqualNode(fresh)) return;
    const alike = old instanceof Element && old.cloneNode().isEqualNode(fresh.cloneNode());
    if (alike)
      patchChildren(old, fresh);
    else
      old.replaceWith(fresh);
  };
  const patchChildren = (old, fresh) => {
    const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
    news.forEach((child, i) => (olds[i] ? patch(olds[i], child) : old.append(child)));
    olds.slice(news.length).forEach((child) => child.remove());
  };
  patchChildren(parent, element('div', {}, ...children));
}

// A column is [heading, class, a function from a row to its cell's content].
function table(columns, rows) {
  const cells = (tag, content) =>
      element('tr', {}, columns.map((column) => element(tag, {class: column[1]}, content(column))));
  return element(
      'table',
      {},
      element('thead', {}, cells('th', ([heading]) => heading)),
      element('tbody', {}, rows.map((row) => cells('td', ([, , cell]) => cell(row)))),
  );
}

const section = (title, ...content) => element('section', {}, element('h2', {}, title), content);
const small = (text) => text && element('small', {}, text);
const hint = (...content) => element('p', {class: 'hint'}, content);
const problem = (text) => element('div', {class: 'problem'}, text);

// "JOB_STATE_QUEUED" and "queued" both read "queued".
function state(name) {
  const short = name.replace(/^[A-Z]+_(STATE|OUTCOME|TARGET)_/, '').toLowerCase();
  const text = short === 'unspecified' ? 'unknown' : short.replace('_', ' ');
  return element('span', {class: `state ${short}`}, text);
}

function meter(share) {
  const width = `${(100 * Math.min(1, share)).toFixed(1)}%`;
  return element('div', {class: 'meter'}, element('div', {style: {width}}));
}

const count = (number) => number?.toLocaleString('en-US', {maximumFractionDigits: 0});

function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, number)) / 10));
  return `${(number / 1024 ** power).toFixed(power && 1)} ${
          ['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const TIME_FORMAT = new Intl.DateTimeFormat(undefined, {dateStyle: 'medium', timeStyle: 'short'});
const when = (time) => (time ? TIME_FORMAT.format(new Date(time)) : '');

// The whole state of the page is in its address, so that any view can be bookmarked.
const address = (view, query = {}) => `#${view}?${new URLSearchParams(query)}`;
const runLink = (id, text) => element('a', {href: address('run', {id})}, text);

async function ask(topic, query = {}) {
  const response = await fetch(`api/${topic}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error('`temper ui` does not answer. Is it still running?');
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
