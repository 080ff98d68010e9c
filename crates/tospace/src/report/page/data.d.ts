// What `report/mod.rs` puts into a page: the methods' results, of which these are the members in use.

interface Partly {
  complete: boolean;
  gaps?: { start: string; bytes: number; reason: string }[];
  notes?: string[];
}

interface Space { name: string; start: string; top: string; end: string; used: number }
interface HeapState extends Partly { phase: string; gcCompleted: number; spaces: Space[] }
interface TypeCount { type: string; count: number; bytes: number; loaderName?: string }
interface Histogram extends Partly { types: TypeCount[] }
interface Row { depth: number; type: string; name?: string; field?: string; count: number; retained: number; offHeap?: number; address: string; why?: string }
interface Retained extends Partly { tree: Row[]; types: { type: string; retained: number }[]; reachable: number; offHeap?: { bytes: number }; gc: number }

interface Link { type: string; name?: string; field: string | null; key?: string; internal?: boolean; repeats?: number }
interface Suspect {
  kind: string;
  summary: string;
  retained: number;
  share: number;
  offHeap?: number;
  root: { name: string };
  path: Link[];
  expression: string;
  contents: TypeCount[];
}
interface Leaks extends Partly { suspects: Suspect[]; reachable: number }
interface NativeOwner { type: string; holder: string; kind: string; count: number; bytes: number; likely: boolean }
interface Owners extends Partly { owners: NativeOwner[] }
interface Waste extends Partly { items: { kind: string; bytes: number; count: number; holder: string }[]; bytes: number }
interface Loader { type?: string; name?: string; classes: number; instances: number; retained: number; closed: boolean; reachable: boolean; why?: string }
interface Loaders extends Partly { loaders: Loader[]; reachable: number }
interface Threads extends Partly { threads: { id: number; name: string; state?: string }[]; deadlocks: number[][] }

interface Finding { kind: string; message: string; holder?: string; holderType?: string; field?: string; value?: string }
interface Verified extends Partly { findings: Finding[]; objects: number }

interface Frame { pc?: string; function?: string; module?: string; file?: string; line?: number }
interface Site { bytes: number; count?: number; frames: Frame[]; applicationFrame?: number | null }
interface Category { name: string; reserved: number; committed: number; resident: number | null }

interface Census {
  rss: number | null;
  unaccounted: number | null;
  unaccountedReserved?: number;
  unaccountedCommitted?: number;
  threads: number;
  classes: number | null;
  malloc: { allocator: string; inUse: number | null; free: number | null };
  lostRecords: number;
  categories: Category[];
  sites?: Site[];
  regionSites?: { reserved: number; committed: number; frames: Frame[]; applicationFrame?: number | null }[];
  notes: string[];
}

interface Trend { name: string; kind: string; bytesPerHour: number; bytes: number; seconds: number }
interface Series { name: string; kind: string; points: { seconds: number; low: number; high: number }[] }
interface Trends { growing: Trend[]; seconds: number; samples: number; heapSamples: number; series?: Series[]; notes: string[] }

interface Data {
  title: string;
  headline: string;
  time: number;
  version: string;
  target: { capabilities: { heap: boolean; missing: Record<string, string> } };
  /** Why a part is absent, by its name here. */
  missing: Record<string, string>;
  state?: HeapState;
  histogram?: Histogram;
  retained?: Retained;
  leaks?: Leaks;
  owners?: Owners;
  waste?: Waste;
  loaders?: Loaders;
  threads?: Threads;
  verified?: Verified;
  native?: Census;
  growth?: Census;
  trends?: Trends;
}

/** A node of a treemap or a flame graph. Its children's bytes add up to at most its own. */
interface Tree { name: string; label?: string; bytes: number; detail: string[]; hue: number; children: Tree[] }
interface Box { x: number; y: number; width: number; height: number }
type Content = Node | string | false | undefined | null;
