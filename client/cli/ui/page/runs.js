// One run, and several side by side.

const MOST_LOG_LINES = 1000;

function figures(pairs) {
  const pair = ([label, text]) =>
      element('div', {}, element('dt', {}, label), element('dd', {}, text));
  return element('dl', {}, pairs.filter(([, text]) => text != null).map(pair));
}

// Charts that zoom together, by asking for a range of steps.
function chartsPart(query) {
  const grid = element('div', {class: 'grid'});
  const note = element('div');
  const zoom = ([from, to] = ['', '']) => change({from: from && Math.max(0, from), to});
  const charts = new Charts(grid, zoom);
  function show(data) {
    const whole = element('button', {onclick: () => zoom()}, 'Show all steps');
    if (query.has('to'))
      update(
          note, hint(`Steps ${count(+query.get('from'))} to ${count(+query.get('to'))}. `, whole));
    else
      update(
          note, hint(data.length ? 'Drag over a chart to zoom in.' : 'No step has been made yet.'));
    charts.show(data);
  }
  return {content: [note, grid], show, close: () => charts.close()};
}

// The log loads by itself, so that a long one holds up no chart.
function logPart(id) {
  const log = element('pre', {id: 'log', tabindex: 0});
  const note = hint();
  let after = 0;
  let loading = false;
  async function load() {
    const lines = await ask('logs', {id, after});
    if (lines.length === 0) return;
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 20;
    for (const {time, attempt, rank, text} of lines) {
      const source = attempt ? `attempt ${attempt}, rank ${rank}` : 'prepare';
      log.append(`${new Date(time).toLocaleTimeString('en-GB')} [${source}] ${text}\n`);
    }
    while (log.childNodes.length > MOST_LOG_LINES) log.firstChild.remove();
    after = Number(lines.at(-1).sequence);
    if (after > MOST_LOG_LINES)
      note.textContent = `The last ${count(MOST_LOG_LINES)} of ${
          count(after)} lines. \`temper logs ${id}\` prints all.`;
    if (follows) log.scrollTop = log.scrollHeight;
  }
  function refresh() {
    if (loading) return;
    loading = true;
    load().catch((error) => (note.textContent = error.message)).finally(() => (loading = false));
  }
  return {content: section('Log', log, note), refresh};
}

function memorySection(job) {
  const plan = job.attempts.findLast((attempt) => attempt.memory?.total_bytes > 0)?.memory ??
      job.plan?.memory;
  const pools = Object.entries(plan?.pools ?? {})
                    .filter(([, size]) => size > 0)
                    .sort((a, b) => b[1] - a[1] || a[0].localeCompare(b[0]));
  if (pools.length === 0) return null;
  const bar = (size) => element('div', {style: {width: `${(100 * size) / pools[0][1]}%`}});
  const columns = [
    ['Pool', '', ([name]) => name.replaceAll('_', ' ')],
    ['Size', 'number', ([, size]) => bytes(size)], ['', 'bar', ([, size]) => bar(size)]
  ];
  const limit = plan.limit_bytes > 0 ? `, of ${bytes(plan.limit_bytes)}` : '';
  return section(
      'Memory of a rank', table(columns, pools),
      hint(`${bytes(plan.total_bytes)} in all${limit}.`));
}

function attemptsSection(job) {
  if (job.attempts.length === 0) return null;
  const hosts = ({hosts, device_name, transport}) =>
      [hosts.map((host) => `${host.worker} × ${host.devices.length}`).join(', '),
       small([device_name, transport?.name].filter(Boolean).join(', ')),
  ];
  const outcome = (attempt) =>
      [state(attempt.outcome.endsWith('UNSPECIFIED') ? job.state : attempt.outcome),
       small(attempt.failure?.message),
  ];
  const time = ({start_time, end_time}) =>
      [when(start_time),
       small(end_time && duration((new Date(end_time) - new Date(start_time)) / 1000))];
  const columns = [
    ['#', 'number', (attempt) => count(attempt.number)], ['Outcome', '', outcome],
    ['Hosts', '', hosts], ['From step', 'number', (attempt) => count(attempt.resumed_step)],
    ['Started', 'number wide', time]
  ];
  return section('Attempts', table(columns, job.attempts.toReversed()));
}

function resultsSection(job) {
  const place = (text) => (/^https?:\/\//.test(text) ? element('a', {href: text}, text) : text);
  const rows = [
    ['Model', job.model_dir],
    ['Adapter', job.adapter_dir],
    ['Checkpoints', job.checkpoints.map(({step}) => `step ${count(step)}`).join(', ')],
    ...job.deliveries.map(
        (delivery) =>
            [delivery.target.endsWith('MLFLOW') ? 'MLflow' : 'Mirror',
             [state(delivery.state), ' ', place(delivery.location), small(delivery.problem)],
  ]),
  ].filter(([, value]) => value);
  return rows.length > 0 && section('Results', pairs(rows));
}

function pairs(rows) {
  const row = ([name, ...cells]) => element(
      'tr', {}, element('th', {scope: 'row'}, name),
      cells.map((cell) => element('td', {}, cell ?? '–')));
  return element(
      'div', {class: 'scroll'}, element('table', {}, element('tbody', {}, rows.map(row))));
}

function runView(query, site) {
  const [header, details, settings] =
      [element('header'), element('div', {class: 'grid halves'}), element('div')];
  const charts = chartsPart(query);
  const log = site.cluster ? logPart(query.get('id')) : null;

  function show(answer) {
    const {job, runs: [run]} = answer;
    const {step, steps, seconds_left} = job.progress ?? {};
    document.title = `${run.name} · Temper`;
    const about = [
      job.spec?.name && job.id, job.spec?.model?.source, job.team && `${job.creator}, ${job.team}`,
      when(job.create_time)
    ];
    const failed = job.state === 'JOB_STATE_FAILED';
    update(
        header,
        element('h1', {}, run.name),
        element('p', {}, about.filter(Boolean).join(' · ')),
        element(
            'p', {}, state(job.state), !failed && job.status && `: ${job.status}`,
            seconds_left != null && `; ${duration(seconds_left)} left`),
        steps > 0 && meter(step / steps),
        failed && problem(job.status),
        figures(answer.figures.map(
            ({
              name,
              label,
              texts: [text]
            }) => [label, name === 'step' && steps > 0 ? `${text} of ${count(steps)}` : text])),
    );
    charts.show(answer.charts);
    const warnings = job.warnings.map((warning) => element('li', {}, warning));
    update(
        details, warnings.length > 0 && section('Warnings', element('ul', {}, warnings)),
        memorySection(job), attemptsSection(job), resultsSection(job));
    update(settings, pairs(Object.entries(answer.all_settings)));
    log?.refresh();
  }

  const content = [
    header, charts.content, details, log?.content,
    element('details', {}, element('summary', {}, 'Settings'), settings)
  ];
  return {title: 'Run', content, load: () => ask('run', query), show, close: charts.close};
}

function compareView(query) {
  const tables = element('div');
  const charts = chartsPart(query);

  function show({runs, settings, figures, charts: data}) {
    const heading = (run, i) => {
      const style = {'--line': `var(--c${i % Charts.COLOURS})`};
      return element('b', {class: 'swatch', style}, runLink(run.id, run.name));
    };
    update(
        tables,
        pairs([
          ['', ...runs.map(heading)],
          ['State', ...runs.map((run) => state(run.state))],
          ...settings.map(({name, values}) => [element('code', {}, name), ...values]),
          ...figures.map(({label, texts}) => [label, ...texts]),
        ]),
        hint(
            settings.length ? 'Only the settings that differ are listed.' :
                              'No known setting differs.'),
    );
    charts.show(data);
  }

  const content = [
    element('h1', {}, `${query.getAll('id').length} runs`), charts.content,
    section('Settings and figures', tables)
  ];
  return {title: 'Compare', content, load: () => ask('compare', query), show, close: charts.close};
}
