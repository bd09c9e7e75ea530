// Shows the view that the address names, and keeps it fresh.
//
// A view has a `title` and `content`, `load` to fetch its data, `show` to draw that, and perhaps
// `close`.

const VIEWS =
    new Map(Object.entries({jobs: jobsView, fleet: fleetView, run: runView, compare: compareView}));
const REFRESH_MILLISECONDS = 1500;

let current = null;
// Counts the loads, so that an answer that has been overtaken is dropped.
let loads = 0;
let timer = 0;

function report(error) {
  const banner = document.getElementById('problem');
  banner.textContent = error?.message ?? '';
  banner.hidden = !error;
}

async function refresh() {
  clearTimeout(timer);
  const load = ++loads;
  try {
    const data = await current.view.load();
    if (load !== loads) return;
    document.getElementById('view').hidden = false;
    current.view.show(data);
    report(null);
  } catch (error) {
    if (load !== loads) return;
    report(error);
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MILLISECONDS);
}

// Changes the query of the view without building it again. An empty value removes its name.
function change(values) {
  for (const [name, value] of Object.entries(values)) {
    if (value === '')
      current.query.delete(name);
    else
      current.query.set(name, value);
  }
  history.replaceState(null, '', address(current.name, current.query));
  refresh();
}

function route(site) {
  const [, wanted, text] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const name = VIEWS.has(wanted) ? wanted : 'jobs';
  const query = new URLSearchParams(text);
  current?.view.close?.();
  current = {name, query, view: VIEWS.get(name)(query, site)};
  document.title = `${current.view.title} · Temper`;

  const here = name === 'jobs' && query.get('group') === 'queue' ? 'Queue' : current.view.title;
  const link = (title, href) =>
      element('a', {href, 'aria-current': title === here && 'page'}, title);
  update(
      document.getElementById('top'),
      element('b', {}, 'Temper'),
      link('Jobs', address('jobs')),
      site.cluster &&
          [link('Queue', address('jobs', {group: 'queue'})), link('Fleet', address('fleet'))],
      small(site.title),
  );
  const main = document.getElementById('view');
  main.hidden = true;
  main.replaceChildren(element('div', {}, current.view.content));
  report(null);
  refresh();
}

ask('site').then((site) => {
  addEventListener('hashchange', () => route(site));
  document.addEventListener('visibilitychange', () => document.hidden || refresh());
  route(site);
}, report);
