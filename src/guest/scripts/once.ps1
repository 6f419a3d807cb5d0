# Runs the commands that standard input lists, and prints why they failed. Of several copies of this script the first does the work.
$null = [IO.Directory]::CreateDirectory($notes)
$lock = Lock-File (Get-Note 'after') 'OpenOrCreate'
if ($lock.Length -eq 0) {
    $lock.WriteByte(1)
    $lock.Flush($true)
    [IO.File]::WriteAllText((Get-Note 'fault'), "$(Invoke-Each (Read-Payload ([Console]::In.ReadToEnd())))")
}
[Console]::Out.Write([IO.File]::ReadAllText((Get-Note 'fault')))
