import time
from html.parser import HTMLParser

from tests.support.cluster import ENDLESS, ROWS, job_spec, logged
from tests.support.fake_gpus import FakeGpus, write_config
from tests.support.page import lines

MARKUP = "</title></pre><script>alert(1)</script><img src=x onerror='y'>&amp;"


def trained(out, name):
    return [value for value in logged(out, name) if value is not None]


class Page(HTMLParser):
    def __init__(self, out):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed((out / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def after(self, label):
        return self.texts[self.texts.index(label) + 1]

    def has(self, text):
        return any(text in own for own in self.texts)


def test_report_shows_the_job_and_keeps_its_text_as_text(tmp_path, make_cluster, request):
    folder = tmp_path / "<b id='data'>"
    spec = job_spec(folder, "", steps=12)
    spec["data"] |= {"bad_rows": "drop", "eval_fraction": 0.25}
    with (folder / "rows.jsonl").open("a") as rows:
        rows.write('{"input_ids": ["<svg onload=z>"]}\n')
    cluster = make_cluster()
    model = write_config(folder / "model")
    job = cluster.wait(cluster.client.create(spec | {"name": MARKUP, "model": model}))

    page = Page(folder / "out")
    assert page.texts.count(MARKUP) == 2
    assert page.has(f'{folder}/rows.jsonl row {ROWS + 1}: input_ids holds "<svg onload=z>"')
    assert not {tag for tag, _ in page.elements} & {"svg", "img", "link", "a", "iframe"}
    assert not {n for _, own in page.elements for n in own} & {"src", "href", "onload"}
    assert [tag for tag, _ in page.elements].count("script") == 2  # The record and the charts.

    losses = trained(folder / "out", "loss")
    assert page.has("Finished after step 12 of 12")
    assert page.after("Last loss") == f"{losses[-1]:.4f}"
    assert page.after("Tokens") == f"{sum(trained(folder / 'out', 'tokens')):,}"
    assert (page.after("rows dropped"), page.after("rows held out")) == ("1", str(ROWS // 4))
    assert page.has("SM activity was not measured: the job ran on CPUs")
    assert {"weights", "gradients", "optimizer", "activations"} < set(page.texts)

    fetched = cluster.client.download(job, tmp_path / "fetched")
    assert (fetched / "report.html").read_bytes() == (folder / "out/report.html").read_bytes()

    tab = request.getfixturevalue("page")
    tab.goto((fetched / "report.html").as_uri())
    assert tab.title() == MARKUP
    assert list(lines(tab, "Loss")["training"].values()) == losses


def test_each_attempt_leaves_a_report_of_all_steps_and_of_its_own_gpus(tmp_path, make_cluster):
    gpus = FakeGpus(tmp_path / "gpus", 2)
    gpus.set(0, uncorrected_errors=1, sm_active=90, busy=90)
    cluster = make_cluster(workers=[])
    gpus.add_worker(cluster)
    spec = job_spec(tmp_path, "", ENDLESS, resources={"device": "cuda"})
    job = cluster.client.create(spec | {"model": write_config(tmp_path / "model")})

    def train_and_pause(after_step):
        cluster.until(job, lambda job: job.progress.step > after_step)
        time.sleep(2.5)  # The worker samples once a second.
        step = cluster.client.pause(job).progress.step
        page = Page(tmp_path / "out")
        assert page.has(f"Paused after step {step:,}")
        assert page.after("Tokens") == f"{sum(trained(tmp_path / 'out', 'tokens')):,}"
        assert page.after("nvidia-smi's utilisation") == "98.0%"
        return step, page

    step, page = train_and_pause(0)
    assert page.after("SM activity") == "16.0%"

    gpus.set(1, gpm=0)
    cluster.client.resume(job)
    _, page = train_and_pause(step)
    assert "SM activity" not in page.texts
    assert page.has("GPM counters could not be read")
