(* Calls stubs of [buggy.c] or [sound.c]: stubs NAME,... CALLS [fork]. It counts the calls on its standard output.
   With [fork] a child makes them, once the parent has called a stub. *)

type holder = { mutable held : string }
type owner

external pair : string -> string * string = "stub_pair"
external names : int -> string * string = "stub_names"
external returned : string -> string = "stub_returned"
external checksum : string -> int64 * int = "stub_checksum"
external copy : string -> string = "stub_copy"
external boxed : float -> float option = "stub_boxed"
external range : int -> int list = "stub_range"
external twice : (unit -> unit) -> int array -> int = "stub_twice"
external remember : string -> unit = "stub_remember"
external recall : unit -> string = "stub_recall"
external put : Unix.file_descr -> string -> int = "stub_put"
external fail : string -> unit = "stub_fail"
external seventh : int -> int -> int -> int -> int -> int -> string -> string option = "unused" "stub_seventh"
external rare : int -> string -> string option = "stub_rare"
external set : holder -> string -> unit = "stub_set"
external set_quickly : string array -> int -> string -> unit = "stub_set_quickly" [@@noalloc]
external label : int -> string * string = "stub_label"
external table : string -> string array = "stub_table"
external publish : string -> unit = "stub_publish"
external unfilled : int -> string * int = "stub_unfilled"
external half : int -> int * int = "stub_half"
external big : int -> string array = "stub_big"
external early : string -> int = "stub_early"
external quick : int -> Obj.t = "stub_quick" [@@noalloc]
external finished : string -> int * int = "stub_finished"
external owner : string -> owner = "stub_owner"
external owned : owner -> string = "stub_owned"
external put_owned : Unix.file_descr -> owner -> int = "stub_put_owned"

let () =
  let holder = { held = "" } and shelf = Array.make 3000 "" and null = Unix.openfile "/dev/null" [ O_WRONLY ] 0 in
  Gc.minor ();
  let call n name =
    let text = "text " ^ string_of_int n in
    let same () = "text " ^ string_of_int n in
    match name with
    | "pair" -> let a, b = pair text in a = same () && b == a
    | "names" -> names n = ("first", "second")
    | "returned" -> let result = returned text in result = same ()
    | "checksum" -> let _, first = checksum text in first = Char.code 't'
    | "copy" -> let result = copy text in result = same ()
    | "boxed" -> boxed (float n) = Some (float n)
    | "range" -> range 300 = List.init 300 Fun.id
    | "twice" -> twice (fun () -> ignore (Sys.opaque_identity (same ()))) (Array.make 2 n) = 2 * n
    | "recall" -> remember text; let expected = same () in recall () = expected
    | "put" -> let length = String.length text in put null text = length
    | "fail" -> ( try fail text; false with Failure message -> message = same ())
    | "seventh" -> let result = seventh 1 2 3 4 5 6 text in result = Some (same ())
    | "rare" -> let result = rare n text in result = None || result = Some (same ())
    | "late" -> let result = rare (if n = 200 then 47 else 1) text in result = None || result = Some (same ())
    | "set" -> set holder text; holder.held = same ()
    | "set_quickly" -> set_quickly shelf (2999 - (n mod 100)) text; shelf.(2999 - (n mod 100)) = same ()
    | "label" -> label n = ("first", "second")
    | "table" -> let result = table text in result.(299) = same ()
    | "publish" -> publish text; same () <> ""
    | "unfilled" -> unfilled n = ("first", n)
    | "half" -> half n = (n, 0)
    | "big" -> (big 300).(299) = "element"
    | "early" -> early text = 0
    | "quick" -> Obj.is_int (quick n)
    | "finished" -> let length = String.length text in finished text = (length, Char.code 't')
    | "owned" -> let result = owned (owner text) in result = same ()
    | "put_owned" -> let length = String.length text in put_owned null (owner text) = length
    | "crash" -> !(Sys.opaque_identity (Obj.magic 0 : bool ref))
    | other -> failwith other
  in
  let names_asked = String.split_on_char ',' Sys.argv.(1) and calls = int_of_string Sys.argv.(2) in
  if Array.mem "fork" Sys.argv then begin
    ignore (Sys.opaque_identity (owner (string_of_int calls)));
    if Unix.fork () <> 0 then (ignore (Unix.wait ()); exit 0)
  end;
  for n = 1 to calls do
    if n <= 60 then Printf.printf "call %d\n%!" n;
    if not (List.for_all (call n) names_asked) then (print_endline "wrong result"; exit 3)
  done;
  Printf.printf "%d calls\n" calls
