"""The live view's dialogue for releasing a pod: choose a remedy, read what it destroys, approve, and follow it."""

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import Footer, OptionList, Static

from podthaw.api.stuck import StuckPod
from podthaw.errors import UnusableInput
from podthaw.kube.watch import start_thread
from podthaw.text import printable
from podthaw_cli.backends.releases import Releases
from podthaw_cli.commands.release import Follower
from podthaw_cli.proposals import PodRemedy, Proposal, proposals_for, remedies_of
from podthaw_cli.render.remedies import full_pod_name, question_lines

_TIMEOUT_SECONDS = 180


def on_offer(records: list[StuckPod]) -> list[Proposal]:
    """Every remedy of every pod that has a StuckPod. A remedy that frees several pods is listed once."""
    known = [record for record in records if record.metadata.uid]
    proposals: list[Proposal] = []
    for record in known:
        for remedy in remedies_of(record):
            member = PodRemedy(record, remedy)
            if not any(member in proposal.members for proposal in proposals):
                proposals += proposals_for([member], known)
    return proposals


class ReleaseScreen(Screen[None]):
    """Only `y` approves, and only once the question has been shown."""

    BINDINGS = [Binding("y", "approve", "Go on"), Binding("escape,n", "app.pop_screen", "Back")]
    DEFAULT_CSS = "OptionList { height: auto; max-height: 50%; } #question { padding: 1; }"

    def __init__(self, releases: Releases, proposals: list[Proposal], selected_uid: str | None) -> None:
        super().__init__()
        self._releases = releases
        # Those for the selected pod come first.
        self._proposals = sorted(proposals, key=lambda p: all(m.record.spec.pod_uid != selected_uid for m in p.members))
        self._shown: Proposal | None = None
        self._lines: list[str] = []
        self._approved = False

    def compose(self) -> ComposeResult:
        firsts = (proposal.members[0] for proposal in self._proposals)
        yield OptionList(*(Text(printable(f"{full_pod_name(record)}: {remedy.summary}")) for record, remedy in firsts))
        with VerticalScroll():
            yield Static(id="question")
        yield Footer()

    def on_mount(self) -> None:
        self.query_one(OptionList).highlighted = 0

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if not self._approved:
            self._shown = self._proposals[event.option_index]
            self._lines = question_lines(self._releases.with_current_claims(self._shown))
            self._add("Go on? [y/N]")

    def _add(self, line: str) -> None:
        self._lines.append(line)
        if self.is_attached:
            self.query_one("#question", Static).update(Text("\n".join(map(printable, self._lines))))

    def action_approve(self) -> None:
        if self._approved or (proposal := self._shown) is None:
            return
        self._approved = True
        self.query_one(OptionList).disabled = True
        app = self.app
        self._add("Approved.")

        def tell(line: str) -> None:
            if app.is_running:
                app.call_from_thread(self._add, line)

        def follow() -> None:
            try:
                for record in Follower(self._releases, tell, _TIMEOUT_SECONDS).run(proposal, dry_run=False).staying:
                    if diagnosis := record.status.diagnosis:
                        tell(f"{full_pod_name(record)}: {diagnosis.summary} Next step: {diagnosis.next_step}")
            except UnusableInput as error:
                tell(str(error))

        start_thread("release", follow)
