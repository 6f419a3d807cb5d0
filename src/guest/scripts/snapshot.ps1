# Copies up to $limit bytes of the file or folder that standard input names into $parts, in pieces of $piece bytes.
# The copy can neither block nor change while it is read. Prints its size and SHA-256.
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
function Exit-Missing($why) { [Console]::Out.WriteLine("sandpool missing $why"); exit }
trap { [Console]::Error.WriteLine($_.Exception.GetBaseException().Message); exit 1 }

$path = [IO.Path]::Combine($work, [Text.Encoding]::UTF8.GetString([Convert]::FromBase64String([Console]::In.ReadToEnd())))
$null = [IO.Directory]::CreateDirectory($parts)
$isFolder = [IO.Directory]::Exists($path)
if (-not $isFolder -and -not [IO.File]::Exists($path)) { Exit-Missing 'it does not exist' }
if ($archive) {
    if (-not $isFolder) { Exit-Missing 'it is not a folder' }
    # By its full name, so that no file in a folder that the sample could write to is run instead.
    $program = if ($env:SystemRoot) { "$env:SystemRoot\System32\tar.exe" } else { 'tar' }
    $start = New-Object Diagnostics.ProcessStartInfo $program, '-c -f - --exclude .sandpool .'
    $start.WorkingDirectory, $start.UseShellExecute, $start.RedirectStandardOutput = $path, $false, $true
    $source = [Diagnostics.Process]::Start($start).StandardOutput.BaseStream
} else {
    if ($isFolder) { Exit-Missing 'it is a folder; set archive' }
    # The agent itself could not open a file that is still being written.
    $source = [IO.File]::Open($path, 'Open', 'Read', 'ReadWrite, Delete')
}

$reader, $hash, $bytes = (New-Object IO.BinaryReader $source), [Security.Cryptography.SHA256]::Create(), [long]0
for ($number = 0; $bytes -lt [long]$limit; $number++) {
    $data = $reader.ReadBytes([Math]::Min([long]$piece, [long]$limit - $bytes))
    if ($data.Length -eq 0) { break }
    [IO.File]::WriteAllBytes([IO.Path]::Combine($parts, "$number"), $data)
    $null = $hash.TransformBlock($data, 0, $data.Length, $null, 0)
    $bytes += $data.Length
}
$source.Close()
$null = $hash.TransformFinalBlock([byte[]]@(), 0, 0)
[Console]::Out.WriteLine("sandpool copied $bytes $([BitConverter]::ToString($hash.Hash).Replace('-', '').ToLower())")
