(* Works the stubs of Unix and Str: libraries ROUNDS FOLDER. It prints a digest of all their results. *)

let digest = ref (Digest.string "")
let note value = digest := Digest.string (!digest ^ Marshal.to_string value [ No_sharing ])

let files folder round =
  let path = Filename.concat folder ("file" ^ string_of_int (round mod 7)) in
  let file = Unix.openfile path [ O_RDWR; O_CREAT; O_TRUNC ] 0o600 in
  let text = String.make (1 + (round mod 5000)) 'x' in
  note (Unix.write_substring file text 0 (String.length text), Unix.lseek file 0 SEEK_SET);
  let buffer = Bytes.make 100 ' ' in
  note (Unix.read file buffer 0 100, buffer, (Unix.fstat file).st_size, (Unix.LargeFile.stat path).st_size);
  note (Bigarray.Genarray.dims (Unix.map_file file Bigarray.char Bigarray.c_layout false [| -1 |]));
  Unix.close file;
  Unix.symlink path (path ^ ".link");
  note (Filename.basename (Unix.readlink (path ^ ".link")));
  Unix.unlink (path ^ ".link");
  let listing = Unix.opendir folder in
  let rec names () = match Unix.readdir listing with name -> name :: names () | exception End_of_file -> [] in
  note (List.length (names ()) > 2);
  Unix.closedir listing;
  try ignore (Unix.stat (path ^ "/none")) with Unix.Unix_error (error, call, _) -> note (Unix.error_message error, call)

let system round =
  let one, other = Unix.socketpair PF_UNIX SOCK_DGRAM 0 in
  note (Unix.send_substring one (string_of_int round) 0 1 []);
  let ready, _, _ = Unix.select [ one; other ] [] [] 0. in
  note (ready = [ other ], Unix.recvfrom other (Bytes.create 8) 0 8 [], Unix.getsockopt one SO_REUSEADDR);
  List.iter Unix.close [ one; other ];
  note (Unix.gmtime (float (round * 86400)), Unix.mktime (Unix.localtime 1e9), Unix.getpwuid 0, Unix.getgrgid 0);
  note (Unix.string_of_inet_addr (Unix.inet_addr_of_string ("10.0.0." ^ string_of_int (round mod 256))));
  note (Array.length (Unix.environment ()) > 0, Unix.getcwd () <> "", Unix.gettimeofday () > 0.);
  note (Unix.sigprocmask SIG_BLOCK [], (Unix.times ()).tms_utime >= 0.)

(* A child that goes on running OCaml code, and one that runs another program. *)
let children () =
  (match Unix.fork () with
  | 0 -> Unix._exit (List.length (List.init 300_000 string_of_int) mod 7)
  | child -> note (snd (Unix.waitpid [] child)));
  let pipe = Unix.open_process_in "echo child" in
  note (input_line pipe);
  note (Unix.close_process_in pipe)

let text round =
  let line = String.concat " " (List.init 60 (fun n -> Printf.sprintf "word%d=%d" n (n * round))) in
  let pattern = Str.regexp {|\([a-z]+\)\([0-9]+\)=\([0-9]*\)|} in
  note (Str.global_replace pattern {|\3:\1|} line, Str.split (Str.regexp "[ =]") line);
  note (Str.search_backward pattern line 100, Str.string_partial_match pattern line 0, Str.full_split pattern line)

let () =
  for round = 1 to int_of_string Sys.argv.(1) do
    files Sys.argv.(2) round;
    system round;
    text round;
    if round mod 1000 = 3 then children ();
    if round = 4 then Gc.set { (Gc.get ()) with minor_heap_size = 300_000 };
    if round = 5 then Gc.compact ()
  done;
  print_endline (Digest.to_hex !digest)
