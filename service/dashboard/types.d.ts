// The types that the JSDoc comments in static/ refer to. Only `tsc` reads this file.

// The bodies of the public API, as in rungway/wire.py. Fields that no view reads are left out.

export type Value = number | "NaN" | "Infinity" | "-Infinity";
export type Metrics = Record<string, Value>;
export type Params = Record<string, unknown>;
/** Amounts by name, such as `cpu_seconds` and `cost`. What was not measured is absent. */
export type Usage = Record<string, number | undefined>;

export interface Page<Item> {
  items: Item[];
  next: string | null;
}

export interface Spec {
  metric: string;
  mode: "min" | "max";
  max_steps: number;
  repeats?: number;
  finals?: number;
  /** Each entry is a distribution or a constant. */
  space: Params;
  scheduler: { name: string; population?: number; mutate?: string[] };
  limits: Record<string, number | undefined>;
  objectives?: Record<string, "min" | "max">;
  constraints?: Record<string, { min?: number; max?: number }>;
}

export interface Distribution {
  type?: string;
  log?: boolean;
  low?: number;
  high?: number;
  values?: unknown[];
}

export interface Spending {
  owner: string;
  experiments: number;
  usage: Usage;
}

export interface Attempt {
  number: number;
  worker: string;
  start_step: number;
  end_step: number;
  started_at: number;
  seconds: number;
  outcome: string | null;
  usage: Usage | null;
}

export interface Trial {
  id: string;
  experiment_id: string;
  number: number;
  state: string;
  params: Params;
  step: number;
  origin: string;
  parent: string | null;
  start_step: number;
  reason: string | null;
  metrics: Metrics;
  notes: Record<string, unknown>;
  error: string | null;
  checkpoint_step: number | null;
  checkpoint_url: string | null;
  best_checkpoint_step: number | null;
  best_checkpoint_url: string | null;
  attempts: Attempt[];
  data_wait: number | null;
}

export interface Ancestor {
  trial_id: string;
  number: number;
  params: Params;
  start_step: number;
  end_step: number;
  value: Value | null;
}

export interface Standing {
  trial_id: string;
  number: number;
  params: Params;
  step: number;
  value: number;
  metrics: Metrics;
  repeats?: { trial_id: string; value: number }[];
}

export interface Pareto {
  front: Standing[];
  knee: string;
  hypervolume: number;
  reference: Record<string, number>;
}

export interface Edge {
  parameter: string;
  side: "low" | "high";
  bound: number;
  wider: number | null;
  trials: number;
  of: number;
}

export interface Importance {
  shares: Record<string, number>;
  ranges: Record<string, [number, number]>;
  explained: number;
  step: number;
  trials: number;
  edges: Edge[];
  note: string | null;
}

export interface Snapshot {
  trial_id: string;
  number: number;
  step: number;
  role: "main" | "exploiter";
  rating: number;
  rating_error: number;
  is_kept: boolean;
}

export interface League {
  snapshots: Snapshot[];
  matches: { player: number; opponent: number; wins: number; draws: number; losses: number }[];
}

export interface Plan {
  brackets: { trials: number; steps: number }[][];
  total_steps: number;
  warnings: string[];
}

export interface Pass {
  token: string;
  name: string;
  read_only: boolean;
  expires_at: number;
}

export interface Holder {
  worker: string;
  rank: number;
  experiment_id: string;
  owner: string;
  trial_ids: string[];
  cpus: number;
  gpus: number;
  devices: string[];
  is_leaving: boolean;
}

export interface ClusterNode {
  id: string;
  address: string;
  cpus: number;
  gpus: number;
  holders: Holder[];
}

export interface Waiter {
  experiment_id: string;
  name: string;
  owner: string;
  priority: number;
  weight: number;
  workers: number;
  wanted: number;
  reason: string;
}

export interface Cluster {
  nodes: ClusterNode[];
  waiting: Waiter[];
  reason: string | null;
}

export interface FieldError {
  field: string;
  message: string;
}

export interface Problem {
  status: number;
  detail: string;
  errors?: FieldError[];
}

// The bodies of the dashboard's own routes, as in queries.py.

export interface Experiment {
  id: string;
  name: string;
  state: "running" | "paused" | "finished" | "cancelled" | "failed";
  reason: string | null;
  warnings: string[];
  spec: Spec;
  counts: Record<string, number>;
  trials: number;
  steps: number;
  seconds: number;
  created_at: number;
  owner: string;
  packing: string | null;
  usage: Usage;
  progress: number;
  seconds_left: number | null;
  best: Standing | null;
  no_winner: string | null;
  tags: string[];
  note: string | null;
  early_rungs?: EarlyRungs;
  /** These two come only with an experiment's own page. */
  estimate?: { value: number; error: number } | null;
  leaderboard_warning?: string | null;
}

export interface EarlyRungs {
  correlations: { step: number; next_step: number; correlation: number; trials: number }[];
  trust: number;
  eta: number;
}

export type EncodedRow = [
  fields: [
    rank: number | null,
    mean: number | null,
    breach: string | null,
    number: number,
    state: string,
    step: number,
    seconds: number,
    origin: string,
    parent: number | null,
    start: number,
  ],
  params: Params,
  metrics: Metrics,
];

export interface Curve {
  number: number;
  steps: number[];
  values: Value[];
  total: number;
}

export interface RungCutoff {
  bracket: number | null;
  step: number;
  value: number;
  kept: number;
  of: number;
}

export interface Dot {
  trial_id: string;
  number: number;
  step: number;
  metrics: Metrics;
  kind: "dominated" | "trained less" | "infeasible";
}

export interface Front {
  pareto: Pareto | null;
  dots: Dot[];
  left_out: number;
}

export interface TrialPage {
  breach: string | null;
  files: { name: string; size: number; is_output: boolean }[];
  file_count: number;
}

export type ScorePoint = [seconds: number, score: number, trial: number, step: number];

export interface BestSoFar {
  records: ScorePoint[];
  dots: ScorePoint[];
  end: number;
}

export interface TimelineJob {
  experiment: string;
  name: string;
  trial: number;
  worker: string;
  start: number;
  seconds: number;
  start_step: number;
  end_step: number;
  outcome: string | null;
}

// The table of trials.

export interface Row {
  id: string;
  rank: number | null;
  /** The mean value of the configuration's repeats. */
  mean: number | null;
  /** The constraints that it breaks. */
  breach: string | null;
  number: number;
  state: string;
  step: number;
  seconds: number;
  origin: string;
  parent: number | null;
  /** The step at which a clone branched off its parent. */
  start: number;
  value: Value | undefined;
  params: Params;
  metrics: Metrics;
}

export interface Column<Source = Row> {
  key: string;
  name: string;
  /** Read the column's value, which is undefined if the trial has none. */
  of: (row: Source) => unknown;
}

export interface TrialTable {
  rows: Row[];
  columns: Column[];
  params: Column<Pick<Row, "params" | "metrics">>[];
  metrics: string[];
}

/** A term of the filter, without its column. */
export type Comparison = [operator: string, value: string];

// Views and elements.

export type Child = Node | string | number | null | undefined | false | Child[];
export type FieldEvent = Event & { target: HTMLInputElement };
export type FormEvent = SubmitEvent & { target: HTMLFormElement };

export interface Attributes {
  [name: string]: unknown;
  onchange?: (event: FieldEvent) => void;
  oninput?: (event: FieldEvent) => void;
  onsubmit?: (event: FormEvent) => void;
}

/** Anything that was thrown. It has a status if it came from a request. */
export type Failure = Error & Partial<Omit<Problem, "detail">>;
export type QueryChanges = Record<string, string | number | null>;

/** What a view keeps between redraws, until the user leaves it. */
export interface ViewState {
  problem?: string | null;
  specText?: string;
  /** The experiment that the form's spec was copied from. */
  like?: string;
  progress?: string | null;
  isSending?: boolean;
  slowAnswer?: unknown;
  slowRequest?: Promise<unknown>;
  idempotencyKey?: string;
  typingTimer?: number;
  downloadStatus?: string | null;
}

/** The page that is open. All state that is worth sharing is in its address. */
export interface Route {
  path: string;
  /** The groups that the route's pattern captured. */
  captures: string[];
  query: URLSearchParams;
  viewState: ViewState;
  /** Set these keys in the query, and redraw. An empty value removes its key. */
  setQuery: (changes: QueryChanges) => void;
  /** Load the view's data again, and redraw. */
  refresh: () => Promise<void>;
}

export interface Content {
  title: string;
  body: Child;
}

/** A page. Its `render` is given what its `load` returned. */
export interface View {
  load(route: Route): Promise<unknown>;
  render(data: unknown, route: Route): Content;
}

/** A tab of an experiment's page. Its `render` is given what its `load` returned. */
export interface Tab {
  hasCharts?: boolean;
  load(experiment: Experiment, route: Route): Promise<unknown> | null;
  render(data: unknown, experiment: Experiment, route: Route): Child;
}

// Charts, and the part of Plotly that they use.

export type ColourName = "text" | "muted" | "line" | "faint" | "card" | "accent";
export type StatusName = "good" | "warn" | "bad";
export type Theme = Record<ColourName | StatusName | "font", string> &
  Record<"series" | "ramp", string[]>;

export interface AxisLayout {
  [option: string]: unknown;
  type?: string;
  title?: { text: string; standoff: number };
  autorangeoptions?: { clipmin?: number; clipmax?: number };
}

export interface Layout {
  [option: string]: unknown;
  xaxis?: AxisLayout;
  yaxis?: AxisLayout;
}

/** Receives the box that the user dragged over a chart. */
export type Brush = (range: { x: number[]; y: number[] }) => void;

export interface Figure {
  data: object[];
  layout?: Layout;
  brush?: Brush;
  height?: number;
}

export type MakeFigure = (theme: Theme) => Figure;

export interface ChartClick {
  points: { customdata?: string }[];
}

export interface ChartElement extends HTMLElement {
  figure: MakeFigure;
  brush?: Brush;
  /** The page's address when it was last brought up to date. */
  address?: string;
  /** The figure that was last drawn, as JSON. */
  shown?: string;
  on(event: "plotly_click" | "plotly_doubleclick", listener: (click: ChartClick) => void): void;
  on(event: "plotly_selected", listener: (box?: { range?: Parameters<Brush>[0] }) => void): void;
}

declare global {
  const Plotly: {
    react(node: ChartElement, figure: { data: object[]; layout: Layout; config: object }): void;
    relayout(node: ChartElement, layout: Layout): void;
    purge(node: ChartElement): void;
  };
}
