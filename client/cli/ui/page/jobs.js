// The list of jobs, the queue, and the fleet.

const GROUPS = ['all', 'running', 'queue', 'paused', 'succeeded', 'failed', 'cancelled'];
// The runs that are ticked for comparing. They stay ticked from page to page.
const chosen = new Set();

function jobsView(query, site) {
  const tabs = element('nav', {'aria-label': 'States'});
  const list = element('div');
  const compare = element('button', {
    onclick: () => (location.hash = address('compare', [...chosen].map((id) => ['id', id]))),
  });
  const clear = element('button', {onclick: () => (chosen.clear(), showChosen())}, 'Clear');
  const search = element('input', {
    type: 'search',
    'aria-label': 'Search',
    placeholder: site.cluster ? 'Search by name, id, model, team or user' :
                                'Search by name, folder or model',
    value: query.get('search') ?? '',
    oninput: () => change({search: search.value, page: ''}),
  });
  const linkWith = (changes) => {
    const all = Object.entries({...Object.fromEntries(query), ...changes});
    return address('jobs', all.filter(([, value]) => value !== ''));
  };

  function showChosen() {
    compare.textContent = chosen.size < 2 ? 'Tick runs to compare' : `Compare ${chosen.size} runs`;
    compare.disabled = chosen.size < 2;
    clear.hidden = chosen.size === 0;
    for (const box of list.querySelectorAll('input')) box.checked = chosen.has(box.value);
  }

  function tick(job) {
    const onchange = ({target}) => {
      target.checked ? chosen.add(target.value) : chosen.delete(target.value);
      showChosen();
    };
    const label = `Compare ${job.name || job.id}`;
    return element('input', {type: 'checkbox', value: job.id, 'aria-label': label, onchange});
  }

  const progress = ({step, steps}) =>
      steps ? [`${count(step)} / ${count(steps)}`, meter(step / steps)] : count(step || undefined);
  const columns = [
    ['', 'tick', tick],
    [
      'Job', '', (job) => [runLink(job.id, job.name || job.id), small([
                             job.name && job.id, job.model
                           ].filter(Boolean).join(' · '))]
    ],
    [
      'State', '',
      (job) => [state(job.state), job.position > 0 && ` #${job.position}`, small(job.status)]
    ],
    ['Step', 'number wide', progress],
    ['Loss', 'number', (job) => job.loss?.toFixed(4)],
    ['Eval loss', 'number wide', (job) => job.eval_loss?.toFixed(4)],
    ['Tokens/s', 'number wide', (job) => count(job.tokens_per_second)],
    [
      site.cluster ? 'Created' : 'Last step', 'number wide',
      (job) => [when(1000 * job.time), small(job.team && `${job.creator}, ${job.team}`)]
    ],
  ];

  function show({counts, page, pages, rows}) {
    const current = query.get('group') || 'all';
    const groups = GROUPS.filter((group) => counts[group] || group === 'all' || group === current);
    update(tabs, groups.map((group) => {
      const href = linkWith({group: group === 'all' ? '' : group, page: ''});
      const title = `${group[0].toUpperCase()}${group.slice(1)} ${count(counts[group] ?? 0)}`;
      return element('a', {href, 'aria-current': group === current && 'page'}, title);
    }));
    const turn = (to, text) =>
        to >= 1 && to <= pages && element('a', {href: linkWith({page: to})}, text);
    update(
        list,
        rows.length ? table(columns, rows) :
                      hint(query.get('search') ? 'No job matches.' : 'No jobs.'),
        pages > 1 &&
            element(
                'p', {class: 'tools'}, turn(page - 1, 'Previous'),
                small(`Page ${page} of ${pages}`), turn(page + 1, 'Next')),
    );
    showChosen();
  }

  showChosen();
  return {
    title: 'Jobs',
    content: [tabs, element('div', {class: 'tools'}, search, compare, clear), list],
    load: () => ask('jobs', query),
    show,
  };
}

function fleetView() {
  const content = element('div');
  const share = (value) =>
      (value == null ? small('not measured') : [`${Math.round(100 * value)}%`, meter(value)]);
  const use = (device) =>
      (device.job_id ? runLink(device.job_id, device.job_id) : device.problem || 'free');
  const columns = [
    [
      'Worker', '',
      ({worker}) => worker && [worker.name, ' ', state(worker.state), small(worker.problem)]
    ],
    ['Device', '', (row) => row.device],
    ['Use', '', (row) => row.use],
    ['Busy', 'number', ({gpu}) => gpu && share(gpu.busy)],
    ['SMs active', 'number', ({gpu}) => gpu && share(gpu.sm_active)],
  ];

  function rowsOf(worker) {
    const cpus = worker.devices.filter((device) => device.kind === 'DEVICE_CPU');
    const rows = worker.devices.filter((device) => device.kind !== 'DEVICE_CPU')
                     .map((gpu) => ({
                            gpu,
                            device: [gpu.id, small(`${gpu.name}, ${bytes(gpu.memory_bytes)}`)],
                            use: use(gpu)
                          }));
    const free = cpus.filter((cpu) => !cpu.job_id && !cpu.problem).length;
    if (cpus.length) rows.push({device: 'CPU ranks', use: `${free} of ${cpus.length} free`});
    return [{...rows[0], worker}, ...rows.slice(1)];
  }

  function show({workers, warnings}) {
    const gpus = workers.flatMap((worker) => worker.devices)
                     .filter((device) => device.kind !== 'DEVICE_CPU');
    const mean = (name) => {
      const values = gpus.map((gpu) => gpu[name]).filter((value) => value != null);
      return values.length ?
          `${Math.round((100 * values.reduce((a, b) => a + b)) / values.length)}%` :
          null;
    };
    const free =
        workers.filter((worker) => worker.state === 'WORKER_STATE_READY')
            .flatMap((worker) => worker.devices)
            .filter((device) => device.kind !== 'DEVICE_CPU' && !device.job_id && !device.problem);
    update(
        content,
        warnings.map(problem),
        figures([
          ['Workers', count(workers.length)], ['GPUs', count(gpus.length)],
          ['Free', count(free.length)], ['Busy', mean('busy')], ['SMs active', mean('sm_active')]
        ]),
        hint(
            'Busy is nvidia-smi\'s utilisation: the share of time that any kernel ran, even on one SM. SMs active is the share of the GPU that had work.'),
        table(columns, workers.flatMap(rowsOf)),
    );
  }

  return {title: 'Fleet', content, load: () => ask('fleet'), show};
}
