"""What a piece of code asked of the drivers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Launch:
    """On HIP, instructions and bytes of global memory are not counted, and are 0."""

    name: str
    blocks: int
    threads: int  # in a block
    shared: int  # bytes
    serial: int  # the instructions of its longest thread
    instructions: int  # of all its threads
    read: int  # bytes of global memory, as the threads ask for them: there is no cache
    written: int


@dataclass
class Counts:
    launches: list[Launch] = field(default_factory=list)
    copies: int = 0
    fills: int = 0
    waits: int = 0  # every call that blocks the host: also a blocking copy, one into pageable memory, and a free
    allocations: int = 0  # of any kind, from a pool too

    @property
    def queued(self) -> int:
        return len(self.launches) + self.copies + self.fills

    @property
    def serial(self) -> int:
        return sum(launch.serial for launch in self.launches)

    def read(self, log: str) -> None:
        lines = [line.split() for line in log.splitlines()]
        kinds = [line[0] for line in lines]
        self.launches = [Launch(line[1], *map(int, line[2:])) for line in lines if line[0] == "launch"]
        self.copies, self.fills, self.waits, self.allocations = map(kinds.count, ["copy", "fill", "wait", "allocation"])

    def __str__(self) -> str:
        return (
            f"{self.queued} queued ({len(self.launches)} launches, {self.copies} copies, {self.fills} fills), "
            f"{self.waits} waits, {self.allocations} allocations, {self.serial} serial instructions"
        )
